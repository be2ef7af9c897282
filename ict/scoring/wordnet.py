"""The CHAIR script that OPERA, PAI, DeCo and VISTA use, which lemmatises each word by its part of speech."""

from collections.abc import Iterable, Mapping

from ict.data.objects import Lexicon
from ict.errors import IctError

PARTS_OF_SPEECH = {"J": "a", "V": "v", "R": "r"}  # from a Treebank tag's first letter; all else counts as a noun
NEVER_FOUND = ("motor bike", "cheesecake", "iphone")  # the script's list has a stray space or a capital in these
DATA = "punkt_tab averaged_perceptron_tagger_eng wordnet"


class WordnetLexicon(Lexicon):
    def __init__(self, synonyms: Mapping[str, Iterable[str]], official: bool = True) -> None:
        from nltk import PerceptronTagger, WordNetLemmatizer, word_tokenize

        super().__init__(synonyms, official)
        for word in NEVER_FOUND:
            if word not in self.synonyms:
                self.names.pop(word, None)
        self.phrases["wine", "glas"] = "wine glass"
        try:
            self._tokenize, self._tagger, self._lemmatizer = word_tokenize, PerceptronTagger(), WordNetLemmatizer()
            self.lemmas("Two dogs.")
        except LookupError:
            raise IctError(
                f"--rule wordnet needs nltk's data. Get it with `python -m nltk.downloader {DATA}`, or install "
                "conda-forge's nltk_data and set NLTK_DATA to its nltk_data folder."
            ) from None

    def lemmas(self, caption: str) -> list[str]:
        tagged = self._tagger.tag(self._tokenize(caption.lower()))
        return [self._lemmatizer.lemmatize(word, PARTS_OF_SPEECH.get(tag[0], "n")) for word, tag in tagged]
