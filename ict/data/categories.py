"""Category names as the words that a question or a caption would use."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

COCO_NAMES = (  # noqa: SIM905
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,"
    "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,"
    "chair,couch,potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,"
    "toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
).split(",")

IRREGULAR = {"men": "man", "women": "woman", "children": "child", "mice": "mouse", "geese": "goose", "oxen": "ox"}
_NO_SINGULAR = re.compile(
    r".*(ss|us|ics)|.{1,3}|(sun|eye)?glasses|(sweat|under)?pants|(head|ear)phones|scissors|skis|jeans|shorts|trousers"
    r"|goggles|binoculars|pliers|tongs|shears|spectacles|pajamas|overalls|tights|leggings|clothes|stairs|fries|lens"
    r"|canvas|atlas|thermos|rhinoceros|christmas|species|series|news|tennis|iris|axis|chassis|trellis|pelvis|.*[st]is"
)
_PLURALS = (  # the first that matches the whole word applies
    (r"(.*(?:cook|brown|mov|smooth|hood|bean|vegg|zomb|coll)ie|(?:neck|bow)?tie|(?:mag)?pie)s", r"\1"),
    (r"(.*)ies", r"\1y"),
    (r"(.*(?:kni|wi))ves", r"\1fe"),
    (r"(.*(?:lea|loa|shel|wol|cal|hal|scar|hoo))ves", r"\1f"),
    (r"(.*(?:stache|quiche|brioche)|axe)s", r"\1"),
    (r"(.*(?:ch|sh|x|ss|bus|lens|cactus|octopus|virus|tomato|potato|mango|mosquito|buffalo|volcano))es", r"\1"),
    (r"(.*)s", r"\1"),
)


def _singular(word: str) -> str:
    if word in IRREGULAR or word == "people":
        return IRREGULAR.get(word, "person")
    if _NO_SINGULAR.fullmatch(word):
        return word
    for pattern, replacement in _PLURALS:
        if match := re.fullmatch(pattern, word):
            return match.expand(replacement)
    return word


def _spaced(name: str) -> str:
    """TrafficLight, traffic_light and traffic-light are two words each, whereas t-shirt and iPod are one."""
    name = unicodedata.normalize("NFC", name).replace("\0", "")
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=\w{3})-(?=\w{3})|_", " ", name)
    return " ".join(name.lower().split())


def as_words(names: Iterable[str]) -> dict[str, str]:
    """Each name in lower case and in the singular. A sense in brackets stays only where two names need it."""
    plain, senses = {}, {}
    for name in names:
        head, bracket, rest = _spaced(name).partition(" (")
        sense, _, tail = rest.partition(")")
        words = (head + tail).split() or [name]
        if " ".join(words) not in COCO_NAMES and "of" not in words:
            words[-1] = "glass" if words[-2:] == ["wine", "glasses"] else _singular(words[-1])
        plain[name], senses[name] = " ".join(words), f" ({sense})" if bracket else ""
    meanings = defaultdict(set)
    for name, phrase in plain.items():
        meanings[phrase].add(senses[name])
    return {name: phrase + senses[name] if len(meanings[phrase]) > 1 else phrase for name, phrase in plain.items()}
