"""The CHAIR script that OPERA, PAI, DeCo and VISTA use, which lemmatises each word by its part of speech."""

from collections.abc import Iterable, Mapping
from typing import Any

from ict.data.objects import Lexicon
from ict.errors import IctError

PARTS_OF_SPEECH = {"J": "a", "V": "v", "R": "r"}  # from a Treebank tag's first letter; all else counts as a noun
NEVER_FOUND = ("motor bike", "cheesecake", "iphone")  # the script's list has a stray space or a capital in these
DATA = "punkt_tab averaged_perceptron_tagger_eng wordnet"


def _sentence_splitter() -> Any:
    """conda-forge's data has this model and the tagger only in their older format, which nltk can read safely."""
    from nltk.data import find
    from nltk.tokenize.punkt import PunktTokenizer, punkt_pickle_load

    try:
        return PunktTokenizer()
    except LookupError:
        with find("tokenizers/punkt/PY3/english.pickle").open() as file:
            return punkt_pickle_load(file)


def _tagger() -> Any:
    from nltk.data import find
    from nltk.picklesec import allowlisted_pickle_load
    from nltk.tag import PerceptronTagger

    try:
        return PerceptronTagger()
    except LookupError:
        with find("taggers/averaged_perceptron_tagger/averaged_perceptron_tagger.pickle").open() as file:
            sets = [("builtins", "set"), ("__builtin__", "set")]
            return PerceptronTagger.decode_json_obj(allowlisted_pickle_load(file, allowed_globals=sets))


class WordnetLexicon(Lexicon):
    def __init__(self, synonyms: Mapping[str, Iterable[str]], official: bool = True) -> None:
        from nltk import NLTKWordTokenizer, WordNetLemmatizer

        super().__init__(synonyms, official)
        for word in NEVER_FOUND:
            if word not in self.synonyms:
                self.names.pop(word, None)
        self.phrases["wine", "glas"] = "wine glass"
        self._tokenizer, self._lemmatizer = NLTKWordTokenizer(), WordNetLemmatizer()
        try:
            self._splitter, self._tagger = _sentence_splitter(), _tagger()
            self._lemmatizer.lemmatize("dogs")
        except LookupError:
            raise IctError(
                f"--rule wordnet needs nltk's data. Get it with `python -m nltk.downloader {DATA}`, or install "
                "conda-forge's nltk_data and set NLTK_DATA to lib/nltk_data in that environment."
            ) from None

    def lemmas(self, caption: str) -> list[str]:
        sentences = self._splitter.tokenize(caption.lower())
        tagged = self._tagger.tag([word for sentence in sentences for word in self._tokenizer.tokenize(sentence)])
        return [self._lemmatizer.lemmatize(word, PARTS_OF_SPEECH.get(tag[0], "n")) for word, tag in tagged]
