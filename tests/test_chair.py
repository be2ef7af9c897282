"""CHAIR on caption files in every layout, under both rules, and with photos that share a stem."""

import json

import pytest

import ict
from ict.data.objects import Lexicon
from ict.scoring.chair import Truth
from ict.scoring.wordnet import WordnetLexicon

CAPTIONS = {0: "A cat watches two cups.", 5: "A cup."}
LEXICON = Lexicon({"cat": [], "cup": []})


def written(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.fixture
def score(tmp_path):
    objects = written(tmp_path / "objects.json", {"0": ["cat"], "5": ["cup", "bus"]})
    synonyms = written(tmp_path / "synonyms.txt", "cat\ncup\nbus\nchair, seat\n")
    return lambda content, **options: ict.score_chair(
        written(tmp_path / "c.json", content), objects, synonyms, **options
    )


@pytest.fixture(scope="module")
def wordnet():
    try:
        WordnetLexicon({})
    except ict.IctError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("prompt", ["What do you see?", "Describe the photo.", "A detailed account of the photo"])
@pytest.mark.parametrize("field", ["answer", "caption", "output"])
def test_the_prompt_is_never_read_as_the_caption(score, prompt, field):
    scores = score([{"image_id": key, "text": prompt, field: text} for key, text in CAPTIONS.items()])
    assert (scores["chair_s"], scores["chair_i"]) == (0.5, 1 / 3)


def test_a_caption_in_an_unknown_field_needs_the_option(score):
    rows = [
        {"image_id": key, "text": "An account of the photo", "ours": f"So. {text}"} for key, text in CAPTIONS.items()
    ]
    with pytest.raises(ict.IctError, match="--reply-field"):
        score(rows)
    assert score(rows, reply_field="ours")["chair_s"] == 0.5


def test_a_caption_may_end_on_a_question(score):
    rows = [{"image_id": key, "prompt": "Describe it.", "text": f"{text} More?"} for key, text in CAPTIONS.items()]
    assert score(rows)["chair_s"] == 0.5


def test_json_layouts_of_captions(score):
    rows = [{"image_id": key, "caption": text, "metrics": {"CHAIRs": 0}} for key, text in CAPTIONS.items()]
    indented = [json.dumps(row, indent=2) for row in rows]
    for content in ({"overall_metrics": {}, "sentences": rows}, "\n".join(indented), "".join(indented)):
        assert score(content) == {"n": 2, "chair_s": 0.5, "chair_i": 1 / 3, "recall": 2 / 3, "length": 3.5}


def test_the_wordnet_rule_lemmatises_by_part_of_speech(score, wordnet):
    rows = [{"image_id": 0, "caption": "A cat is seated near cats."}, {"image_id": 5, "caption": "A bus stops here."}]
    assert score(rows).items() >= {"chair_s": 0, "recall": 1 / 3}.items()
    expected = {"chair_s": 0.5, "chair_i": 1 / 4, "recall": 2 / 3, "precision": 2 / 3, "f1": 2 / 3}
    assert score(rows, rule="wordnet").items() >= expected.items()


def test_the_wordnet_rule_keeps_its_scripts_blind_spots(wordnet):
    lexicon = WordnetLexicon({"cake": ["cheesecake"], "oven": ["stove", "stove top oven"], "phone": ["iphone"]})
    assert lexicon.mentions("An iPhone and a cheesecake on a stove top oven.") == ["oven", "oven"]


def test_the_wordnet_rule_says_how_to_get_its_data(score, monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    with pytest.raises(ict.IctError, match="nltk.downloader"):
        score([{"image_id": 0, "caption": "A cat."}], rule="wordnet")


def test_long_names_and_underscores_match_in_captions():
    lexicon = Lexicon.everyday(["hot air balloon", "balloon", "traffic_light", "Dogs", "bat_(animal)", "home plate"])
    caption = "Hot air balloons, a balloon, two traffic lights, a dog, bats and the home plate"
    assert lexicon.mentions(caption) == list(lexicon.synonyms)


def instances(path, *file_names):
    images = [{"id": key, "file_name": name} for key, name in enumerate(file_names, 1)]
    annotations = [{"image_id": image["id"], "category_id": image["id"]} for image in images]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "Cups"}]
    return written(path, {"images": images, "annotations": annotations, "categories": categories})


def test_photos_of_one_stem_keep_their_own_objects(tmp_path):
    by_path = written(tmp_path / "o.json", {"a/001.png": ["cat"], "b/001.png": ["cup"]})
    for path in (instances(tmp_path / "i.json", "a/001.png", "b/001.png"), by_path):
        truth = Truth([path], LEXICON)
        assert truth.of(["b/001.png", "photos/a/001.jpg"]) == [["cup"], ["cat"]]
        with pytest.raises(ict.IctError, match="could be"):
            truth.of(["001.png"])
        with pytest.raises(ict.IctError, match="say nothing"):
            truth.of(["c/001.png"])


def test_a_stem_or_an_id_finds_a_photo_only_where_that_is_unambiguous(tmp_path):
    truth = Truth([written(tmp_path / "o.json", {"7": ["cat"], "8": ["cup"]})], LEXICON)
    assert truth.of(["a/7.png", "COCO_val2014_000000000008.jpg", 7]) == [["cat"], ["cup"], ["cat"]]
    with pytest.raises(ict.IctError, match="do not tell these photos apart"):
        truth.of(["a/7.png", "b/7.png"])
    with pytest.raises(ict.IctError, match="say nothing"):
        Truth([instances(tmp_path / "i.json", "x.png")], LEXICON).of(["1.png"])
    with pytest.raises(ict.IctError, match="another object file"):
        Truth([tmp_path / "i.json", instances(tmp_path / "j.json", "y.png")], LEXICON)
