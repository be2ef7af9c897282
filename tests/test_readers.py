"""Files as people save them give the clean file's result, and wrong ones a message that names the place."""

import csv
import io
import json
import shutil
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from labelled import read_scenes
from PIL import Image

import ict
from ict.data import photos as photos_module
from ict.data.folder import PhotoFolder
from ict.data.mme import SUBTASKS, read_mme
from ict.data.photos import ORIENTATION, look_alikes, open_photo, read_photo, read_photos
from ict.data.questions import read_questions
from ict.models.distort import stencil

texts = st.text("ab é,;\t\"'?\n<{[", min_size=1).map(lambda text: f"Is {text}?")
clean_rows = st.lists(st.tuples(texts, st.booleans()), min_size=1, max_size=5)


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "csv,", "csv;", "tsv\t"])
@given(rows=clean_rows, draw=st.data())
def test_any_form_of_a_question_file_gives_the_same_questions(tmp_path_factory, form, rows, draw):
    def pick(*choices):
        return draw.draw(st.sampled_from(choices))

    case, words, as_id = (
        pick(str, str.upper, str.title),
        pick(("no", "yes"), ("No", "Yes"), ("NO", "YES"), (False, True)),
        pick(int, str, float),
    )
    names = [case(name) for name in ("question_id", "image", *pick(("text", "label"), ("question", "answer")), "note")]
    table = [
        dict(zip(names, (as_id(key), "a b.jpg", text, words[label], "x"), strict=True))
        for key, (text, label) in enumerate(rows)
    ]
    path, end = tmp_path_factory.mktemp("q") / f"q.{form.rstrip(',;' + chr(9))}", pick("\n", "\r\n")
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path)
    else:
        text = json.dumps(table, indent=1) if form == "json" else (end * pick(1, 2)).join(map(json.dumps, table))
        if form[-1] in ",;\t":
            output, blank = io.StringIO(), pick([], [[]], [[""] * 5])
            lines = [
                *pick([], [["My questions, 2026"]]),
                *blank,
                names,
                *blank,
                *(row.values() for row in table),
                *blank,
            ]
            csv.writer(output, delimiter=form[-1], lineterminator=end).writerows(lines)
            text = output.getvalue()
        path.write_bytes((pick("", "\ufeff") + text).encode())
    found = [(q.id, q.image, q.text, q.label) for q in read_questions(path)["q"]]
    assert found == [(key, "a b.jpg", text, label) for key, (text, label) in enumerate(rows)]


def lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def question(key, name="dog", **more):
    return {"question_id": key, "image": "a.jpg", "text": f"Is there a {name} in the image?", "label": "yes"} | more


def test_all_that_is_wrong_with_a_question_file_is_told_at_once(tmp_path):
    path = lines(
        tmp_path / "q.jsonl",
        question(1),
        question("1"),
        question(3, label="maybe"),
        question(4, text=""),
        question(5, text="x" * 9000),
    )
    with pytest.raises(ict.IctError) as error:
        read_questions(path)
    for part in (
        "q.jsonl",
        "line 2: duplicate id 1",
        "line 3: the label 'maybe'",
        "line 4: no text",
        "line 5: the question has 9,000",
    ):
        assert part in str(error.value)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "no rows"),
        (b'{"a": 1}\n{"a":', "line 2: not valid JSON"),
        ("é".encode("utf-16"), "UTF-8"),
        (b"a,b\n1,2", "header"),
        (b"id,text\n1,a,b", "line 2: more cells"),
    ],
)
def test_unreadable_files_say_why(tmp_path, content, why):
    (tmp_path / "q.txt").write_bytes(content)
    with pytest.raises(ict.IctError, match=why):
        read_questions(tmp_path / "q.txt")


def test_answers_join_by_id_and_a_mismatch_is_an_error(tmp_path):
    asked, path = lines(tmp_path / "q.jsonl", question(1), question(2, "cat", label="no")), tmp_path / "a.jsonl"
    right = [{"question_id": "2", "text": "No."}, {"question_id": 1, "text": "Hard to say"}]
    assert (
        ict.score_pope(asked, lines(path, *right)).items()
        >= {"accuracy": 0.5, "unparsed": 1, "official_accuracy": 1}.items()
    )
    wrong = {
        "id 1 is missing": right[:1],
        "duplicate id": [*right, right[0]],
        "another split": [right[0] | {"prompt": "Is there a cow in the image?"}, right[1]],
        "no question has the id 3": [*right, {"question_id": 3, "text": "No"}],
    }
    for why, rows in wrong.items():
        with pytest.raises(ict.IctError, match=why):
            ict.score_pope(asked, lines(path, *rows))
    assert ict.score_pope(asked, path, subset=True)["n"] == 2
    assert ict.score_pope(asked, lines(path, question(1, answer="Yes"), question(2, "cat", answer="No")))["f1"] == 1


def test_the_official_files_open_whole(data):
    counts = {path.stem: len(read_questions(path)[path.stem]) for path in (data / "pope/full").iterdir()}
    assert counts.pop("coco_repope_adversarial") == len(
        (data / "pope/full/coco_repope_adversarial.json").read_text().splitlines()
    )
    assert set(counts.values()) == {3000} and sum(map(len, read_mme([data / "mme"]).values())) == 132


def test_the_hubs_pope_parquet_gives_a_set_per_split_with_its_photos(photos, tmp_path):
    image = {"bytes": (photos / "images/photo0.png").read_bytes(), "path": None}
    row = {
        "id": "0",
        "question_id": "1",
        "question": "Is it?",
        "answer": "no",
        "image_source": "COCO_1",
        "image": image,
    }
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"category": c} for c in ("random", "popular")]), tmp_path / "t.parquet"
    )
    sets = read_questions(tmp_path / "t.parquet")
    assert list(sets) == ["t_random", "t_popular"] and sets["t_random"][0].path.read_bytes() == image["bytes"]


def test_mmes_three_layouts_agree_on_all_14_subtasks(photos, tmp_path):
    source, rows = photos / "images/photo0.png", []
    for name in SUBTASKS.values():
        for images, texts in ((f"flat/{name}",) * 2, (f"nested/{name}/images", f"nested/{name}/questions_answers_YN")):
            for folder in (images, texts):
                (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(source, tmp_path / images / "1.png")
            (tmp_path / texts / "1.txt").write_bytes(b"\xef\xbb\xbfA?\tYes\r\n\r\nB?\tNo\r\n")
        shared = {"question_id": f"{name}/1.png", "image": {"bytes": source.read_bytes()}, "category": name}
        rows += [shared | {"question": "A?", "answer": "Yes"}, shared | {"question": "B?", "answer": "No"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "mme.parquet")
    for layout in ("flat", "nested", "mme.parquet"):
        found = {name: [(q.id, q.text, q.label) for q in qs] for name, qs in read_mme([tmp_path / layout]).items()}
        assert found == dict.fromkeys(SUBTASKS.values(), [("1.png/1", "A?", True), ("1.png/2", "B?", False)])
    assert len(read_mme([tmp_path / "flat"], hallucination=True)) == 4


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("CMYK", "a.tif"),
        ("P", "a.png"),
        ("RGBA", "a.PNG"),
        ("LA", "a.png"),
        ("I;16", "a.png"),
        ("RGB", "a.webp"),
    ],
)
def test_any_mode_of_a_photo_gives_its_pixels(photos, tmp_path, mode, name):
    grey = Image.open(photos / "images/photo0.png").convert("L")
    image = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / name, lossless=True)
    assert open_photo(tmp_path / name).tobytes() == grey.convert("RGB").tobytes()


def test_photos_are_found_among_stray_files_in_nested_folders(photos, tmp_path):
    (tmp_path / "my photos/.thumbs").mkdir(parents=True)
    for name in (
        unicodedata.normalize("NFD", "my photos/Café.JPG"),
        "my photos/._Café.JPG",
        "my photos/.thumbs/a.png",
        "notes.txt",
        "my photos/a.png",
        "a.webp",
    ):
        shutil.copy(photos / "images/photo0.png", tmp_path / name)
    folder = PhotoFolder(tmp_path)
    assert len(folder.paths) == 3 and folder.find("café.jpg").endswith(".JPG") and folder.find("other/café.jpg") is None
    with pytest.raises(ict.IctError, match="could be"):
        folder.find("a.jpg")


def test_truncated_and_oversized_photos_are_all_named(photos, tmp_path, monkeypatch):
    for name in ("a.jpg", "b.png"):
        Image.open(photos / "images/photo0.png").resize((900, 900)).save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-2000])
    with pytest.raises(ict.IctError, match=r"(?s)a.jpg is not a whole photo.*b.png is not a whole photo"):
        read_photos(PhotoFolder(tmp_path).paths)
    monkeypatch.setattr(photos_module, "MAX_PIXELS", 1000)
    with pytest.raises(ict.IctError, match="more than 1,000 pixels"):
        read_photo(tmp_path / "a.jpg")


def coco(path, images, annotations):
    categories = [{"id": index, "name": name} for index, name in enumerate(("dog", "cat", "cup", "car"))]
    path.write_text(
        "\ufeff" + json.dumps({"images": images, "annotations": annotations, "categories": categories}), "utf-8"
    )
    return path


@pytest.mark.parametrize(
    ("orientation", "frame"), [(o, "upright") for o in range(1, 9)] + [(o, "stored") for o in range(5, 9)]
)
def test_boxes_stay_on_their_object_under_exif_rotation(tmp_path, orientation, frame):
    stored, exif = stencil((80, 40), [(0.125, 0.25, 0.375, 0.5)]), Image.Exif()
    exif[ORIENTATION] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    upright = open_photo(tmp_path / "a.png")
    labelled = upright if frame == "upright" else stored
    left, top, right, bottom = labelled.getbbox()
    entry = {"id": 1, "file_name": "a.png", "width": labelled.width, "height": labelled.height}
    path = coco(
        tmp_path / "c.json",
        [entry],
        [{"image_id": 1, "category_id": 0, "bbox": [left, top, right - left, bottom - top]}],
    )
    (scene,), _ = read_scenes(path, PhotoFolder(tmp_path))
    assert stencil(upright.size, scene.boxes["dog"]).tobytes() == upright.tobytes()


def test_awkward_boxes_keep_their_object_present_and_are_counted(photos, tmp_path):
    images = [{"id": i, "file_name": f"photo{i}.png", "width": 96, "height": 56} for i in (0, 1, 99)]
    boxes = [
        {"bbox": [48, -9, 99, 37], "iscrowd": 1, "segmentation": {"counts": [1]}},
        {"bbox": [5, 5, 0, 0]},
        {"bbox": [200, 0, 9, 9]},
    ]
    annotations = [{"image_id": "0", "category_id": index, **box} for index, box in enumerate(boxes)]
    scenes, counts = read_scenes(coco(tmp_path / "c.json", images, annotations), PhotoFolder(photos / "images"))
    assert (scenes[0].boxes, scenes[0].absent) == ({"cat": [], "cup": [], "dog": [(0.5, 0, 1, 0.5)]}, ["car"])
    assert sorted(counts.values()) == [1, 1, 2, 6]
    with pytest.raises(ict.IctError, match="annotation 1 names image 0"):
        read_scenes(coco(tmp_path / "c.json", images[1:], annotations), PhotoFolder(photos / "images"))


def test_annotations_as_many_as_train2014s_are_read_for_the_photos_at_hand(photos, tmp_path):
    images = [{"id": i, "file_name": f"photo{i}.png"} for i in range(82_783)]
    annotations = [{"image_id": i % 82_783, "category_id": i % 3, "bbox": [1, 1, 9, 9]} for i in range(604_907)]
    scenes, counts = read_scenes(coco(tmp_path / "c.json", images, annotations), PhotoFolder(photos / "images"))
    assert [sum(map(len, scene.boxes.values())) for scene in scenes] == [8] * 8 and list(counts.values()) == [82_775]


def test_a_fingerprint_survives_re_encoding_and_tells_real_photos_apart(data, tmp_path):
    fitting, testing = (read_photos(PhotoFolder(data / name / "images").paths).values() for name in ("coco", "pope"))
    fingerprints, copies = [photo.fingerprint for photo in fitting], []
    for photo in list(fitting)[::8]:
        open_photo(photo.path).reduce(2).save(tmp_path / "copy.jpg", quality=40)
        copies.append(read_photo(tmp_path / "copy.jpg"))
    assert look_alikes(copies, fingerprints) == copies and not look_alikes(testing, fingerprints)
