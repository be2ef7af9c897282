"""The CHAIR script that OPERA, PAI, DeCo and VISTA use, which lemmatises each word by its part of speech."""

from collections.abc import Iterable, Mapping
from pickle import UnpicklingError
from typing import Any

from ict.data.objects import Lexicon
from ict.errors import IctError

PARTS_OF_SPEECH = {"J": "a", "V": "v", "R": "r"}  # from a Treebank tag's first letter; all else counts as a noun
NEVER_FOUND = ("motor bike", "cheesecake", "iphone")  # the script's list has a stray space or a capital in these
DATA = "punkt_tab averaged_perceptron_tagger_eng wordnet"
PUNKT_CLASSES = ("PunktSentenceTokenizer", "PunktLanguageVars", "PunktToken", "PunktParameters")


def _older_format(resource: str) -> Any:
    """conda-forge's data has the models only as pickles. nltk's loader admits just the types that they consist of."""
    from nltk.data import find
    from nltk.picklesec import allowlisted_pickle_load

    types = [("builtins", "set"), ("__builtin__", "set"), ("builtins", "int"), ("collections", "defaultdict")]
    types += [("nltk.tokenize.punkt", name) for name in PUNKT_CLASSES]
    with find(resource).open() as file:
        return allowlisted_pickle_load(file, allowed_globals=types)


def _sentence_splitter() -> Any:
    from nltk.tokenize import PunktTokenizer

    try:
        return PunktTokenizer()
    except LookupError:
        return _older_format("tokenizers/punkt/PY3/english.pickle")


def _tagger() -> Any:
    from nltk.tag import PerceptronTagger

    try:
        return PerceptronTagger()
    except LookupError:
        parameters = _older_format("taggers/averaged_perceptron_tagger/averaged_perceptron_tagger.pickle")
        return PerceptronTagger.decode_json_obj(parameters)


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
                "conda-forge's nltk_data, set NLTK_DATA to lib/nltk_data in that environment, and run "
                "`chmod -R go-w $NLTK_DATA`, since nltk does not read files that others can write."
            ) from None
        except (UnpicklingError, EOFError, OSError) as error:
            raise IctError(f"Cannot read nltk's data ({error}). Run `python -m nltk.downloader {DATA}`.") from error

    def lemmas(self, caption: str) -> list[str]:
        sentences = self._splitter.tokenize(caption.lower())
        tagged = self._tagger.tag([word for sentence in sentences for word in self._tokenizer.tokenize(sentence)])
        return [self._lemmatizer.lemmatize(word, PARTS_OF_SPEECH.get(tag[0], "n")) for word, tag in tagged]
