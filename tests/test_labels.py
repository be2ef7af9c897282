"""Reading YOLO folders, tables and question rows, alone and mixed."""

import base64
import json
import math
import shutil

import numpy as np
import openpyxl
import pytest
from conftest import NAMES
from hypothesis import given
from hypothesis import strategies as st
from labelled import box_line, objects_of, write_table, write_yolo, written

import ict
from ict.data.labels import read_labels
from ict.data.scenes import AnsweredQuestion
from ict.data.yolo import parse_line
from ict.data.yolo_layout import Classes

LISTED, NUMBERED = f"names: {NAMES}\n", "names:\n" + "".join(f"  {i}: {name}\n" for i, name in enumerate(NAMES))
LINES = "\r\n".join(NAMES) + "\r\n"


def by_content(labels):
    return {
        scene.photo.digest: ({name: np.round(own, 4).tolist() for name, own in scene.boxes.items()}, scene.absent)
        for scene in labels.scenes
    }


def by_name(labels):
    return {scene.photo.name: (list(scene.boxes), scene.absent) for scene in labels.scenes}


@pytest.fixture
def coco(photos):
    return read_labels([photos / "instances.json"], [photos / "images"])


@pytest.mark.parametrize(
    ("images", "labels", "names", "text", "given"),
    [
        ("{}/images", "{}/labels", "data.yaml", "train: ../train/images\nval: ../valid/images\n" + LISTED, "data.yaml"),
        ("{}/images", "{}/labels", "data.yaml", LISTED, ""),
        ("images/{}", "labels/{}", "a.yml", "path: /gone\ntrain: [images/train, images/valid]\n" + NUMBERED, "a.yml"),
        ("d/images/{}", "d/labels/{}", "cfg/a.yaml", "path: ../d\ntrain: images\n" + NUMBERED, "cfg/a.yaml"),
        ("images", "labels", "classes.txt", LINES, "labels"),
        ("images", "labels", "labels/classes.txt", LINES, ""),
        ("obj_{}_data", "obj_{}_data", "obj.names", LINES, "obj.names"),
        ("JPEGImages", "labels", "cfg/voc.names", LINES, ""),
        ("all", "all", "all/_darknet.labels", LINES, ""),
    ],
)
def test_yolo_layouts_give_the_scenes_of_the_same_coco_file(photos, coco, tmp_path, images, labels, names, text, given):
    write_yolo(photos, tmp_path, images, labels)
    written(tmp_path / names, text)
    written(tmp_path / "README.roboflow.txt", "Exported on 1 May")
    written(tmp_path / "train.txt", "data/obj_train_data/photo0.png\n")
    found = read_labels([tmp_path / given], [])
    assert by_content(found) == by_content(coco) and not found.counts


def test_yolo_labels_of_real_photos_are_matched_by_name(data, tmp_path):
    root = data / "coco"
    written(write_yolo(root, tmp_path, images=None) / "classes.txt", "\n".join(objects_of(root)[0]))
    ours, theirs = (
        read_labels([path], [root / "images"], lambda names: sorted(names)[:40]).scenes
        for path in (tmp_path, root / "instances.json")
    )
    for one, other in zip(ours, theirs, strict=True):
        assert (one.photo, list(one.boxes), one.absent) == (other.photo, list(other.boxes), other.absent)
        assert all(np.allclose(one.boxes[name], other.boxes[name], atol=1e-5) for name in one.boxes)


@given(
    st.tuples(*[st.floats(0.3, 0.7)] * 2, *[st.floats(0.01, 0.2)] * 2, st.floats(0, math.pi)),
    st.sampled_from(["", " 0.9"]),
)
def test_an_oriented_box_becomes_the_box_around_it(shape, confidence):
    x, y, width, height, angle = shape
    turn = complex(math.cos(angle), math.sin(angle))
    corners = [complex(x, y) + turn * complex(a * width, b * height) for a, b in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
    line = "0 " + " ".join(f"{corner.real} {corner.imag}" for corner in corners) + confidence
    cos, sin = abs(turn.real), abs(turn.imag)
    across, down = width * cos + height * sin, width * sin + height * cos
    found = parse_line(line, Classes(None, {0: "ship"}))
    assert found.box == pytest.approx((x - across, y - down, x + across, y + down), abs=1e-5)
    assert found.confidence == (0.9 if confidence else None)


def test_polygons_keypoints_and_confidences(photos, coco, tmp_path):
    def polygon(number, left, top, right, bottom):
        return f"{number} {left} {top} {right} {top} {(left + right) / 2} {bottom}"

    forms = {
        "polygon": (polygon, ""),
        "pose": (lambda *one: box_line(*one) + " 0.1 0.1 2 0.9 0.9 1", "kpt_shape: [2, 3]"),
        "predicted": (lambda *one: box_line(*one) + " 0.8", ""),
    }
    for name, (line, more) in forms.items():
        written(write_yolo(photos, tmp_path / name, line=line) / "data.yaml", LISTED + more)
        found = read_labels([tmp_path / name], [])
        assert by_content(found) == by_content(coco)
        assert found.sources[0].origin.startswith("model-labelled") == (name == "predicted")


def test_empty_missing_and_doubtful_labels_and_unused_classes(photos, tmp_path):
    shutil.copytree(photos / "images", tmp_path / "images")
    written(tmp_path / "classes.txt", "Hard_Hats\nvest\nmeatballs\n")
    for name, text in {0: "", 1: "0 .5 .5 .2 .2\n\n1 .5 .5 .2 .2 0.1", 2: "1 .5 .5 0 0", 99: "0 .5 .5 .1 .1"}.items():
        written(tmp_path / f"labels/photo{name}.txt", text)
    found = read_labels([tmp_path], [tmp_path / "images"])
    assert by_name(found) == {
        "photo0.png": ([], ["hard hat", "vest"]),
        "photo1.png": (["hard hat"], []),
        "photo2.png": (["vest"], ["hard hat"]),
    }
    assert found.counts["photos in the folder that are not listed"] == 5
    assert found.counts["listed photos that are not in the folder"] == 1
    assert found.counts["classes that no label uses, left out"] == 1


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("train/labels/photo0.txt", "7 .5 .5 .1 .1", r"photo0.txt, line 1: .* has no class 7"),
        ("train/labels/photo0.txt", "\n0 48 20 10 10", "line 2: coordinates must be fractions"),
        ("train/labels/photo0.txt", "0 nan .5 .1 .1", "must be fractions"),
        ("train/labels/photo0.txt", "dog .5 .5 .1 .1", "expected a class number"),
        ("train/labels/photo0.txt", "0 .5 .5", "takes 4 coordinates"),
        ("train/labels/photo0.txt", "0 .5 .5 .1 .1 17", "not a confidence"),
        ("train/images/photo0.jpg", "", "could label"),
        ("data.yaml", "names: [a, b", "not valid YAML"),
        ("data.yaml", "names: dog", "must list the classes"),
        ("data.yaml", "names: [0, 1, 2, 3, 4]", "a name that a question can use"),
        ("data.yaml", "nc: 5", "no class names"),
        ("classes.txt", "cat\ndog", "name different classes"),
    ],
)
def test_a_bad_yolo_folder_is_refused_with_the_cause(photos, tmp_path, file, text, message):
    root = write_yolo(photos, tmp_path / "a/b/dataset")
    written(root / "data.yaml", LISTED)
    written(root / file, text)
    with pytest.raises(ict.IctError, match=message):
        read_labels([root], [])


def test_every_layout_of_a_table_gives_the_objects_of_the_same_coco_file(photos, coco, tmp_path):
    present = {name: objects for name, (objects, _) in by_name(coco).items()}
    long = [(photo, name.title() + "s") for photo in present for name in present[photo]]
    texts = {
        "long.tsv": "Filename\tClass\n" + "".join(f"{photo}\t{name}\n" for photo, name in long),
        "lists.jsonl": "\n".join(json.dumps({"photo": photo, "tags": names}) for photo, names in present.items()),
        "pandas.csv": ",image,labels\n" + "".join(f'0,{photo},"{names}"\n' for photo, names in present.items()),
        "wide.csv": f"filename, {', '.join(NAMES)}\n"
        + "".join(f"{photo}, {', '.join(str(int(n in own)) for n in NAMES)}\n" for photo, own in present.items()),
        "verdicts.csv": "image,object,present\n"
        + "".join(f"{photo},{name},{name in own}\n" for photo, own in present.items() for name in NAMES),
    }
    book = openpyxl.Workbook()
    for row in [("image", "object"), *long]:
        book.active.append(row)
    book.save(tmp_path / "long.xlsx")
    paths = [written(tmp_path / name, text) for name, text in texts.items()]
    for path in [*paths, tmp_path / "long.xlsx", write_table(photos, tmp_path / "plain.csv")]:
        assert by_name(read_labels([path], [photos / "images"])) == by_name(coco), path


def test_an_empty_cell_is_no_label_and_none_is_one(photos, tmp_path):
    table = written(tmp_path / "t.csv", "image,objects\nphoto0.png,dog\nphoto1.png,\nphoto2.png,None\n")
    found = read_labels([table], [photos / "images"])
    assert by_name(found) == {"photo0.png": (["dog"], []), "photo2.png": ([], ["dog"])}
    assert found.counts["photos whose cell of objects is empty"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,question,answer,objects\nphoto0.png,Why?,yes,dog", "both 'question' and 'objects'"),
        ("image,class,category\nphoto0.png,dog,animal", "could be 'class' or 'category'"),
        ("image,question\nphoto0.png,Why?", "no column `answer`"),
        ("image,question,answer\nphoto0.png,Why?,so\nphoto1.png,Why?,", "line 3: no answer"),
        ("image,question,A,B,answer\nphoto0.png,Which?,x,y,A", "has choices"),
        ("image,class\nphoto0.png,17", "write the object's name"),
        ("image,label\nphoto0.png,yes", "needs a column `objects`"),
        ("id,objects\n1,dog", "no column `image`"),
        ("image,objects\nphoto0.png,dog\n,cat", "line 3: image must name one photo"),
        ("image,objects\nother.png,dog", "None of the 1 photos"),
    ],
)
def test_a_bad_or_ambiguous_table_is_refused_with_the_cause(photos, tmp_path, text, message):
    with pytest.raises(ict.IctError, match=message):
        read_labels([written(tmp_path / "t.csv", text)], [photos / "images"])


def test_a_count_is_not_a_yes_and_a_table_may_hold_its_photos(photos, tmp_path):

    image = base64.b64encode((photos / "images/photo0.png").read_bytes()).decode()
    answers = {"Open?": "Yes.", "How many?": 1, "Shut?": False, "Which letter?": "N", "What?": "No one"}
    rows = [{"image": image, "question": question, "answer": answer} for question, answer in answers.items()]
    (scene,) = read_labels([written(tmp_path / "rows.json", json.dumps(rows))], []).scenes
    assert [row.answer for row in scene.answered] == [True, "1", False, "N", "No one"]
    assert scene.photo.path.read_bytes() == (photos / "images/photo0.png").read_bytes()


def test_sources_keep_their_own_absences_and_conflicts_are_settled_and_counted(photos, tmp_path, stderr):
    rows = [
        "photo0.png,Is there a dog in the image?,no",  # against the first table
        "photo0.png,Is there a\xa0van in the image?,yes",  # against the second one's omission
        "photo0.png,Is there a dog in the image on the left?,no",
        "photo1.png,Is it day?,yes",
        "photo1.png,Is it day?,no",
    ]
    files = [
        written(tmp_path / "a.csv", "image,objects\nphoto0.png,dog\nphoto1.png,cat\n"),
        written(tmp_path / "b.csv", "image,objects\nphoto0.png,cat\nphoto2.png,van\n"),
        written(tmp_path / "c.csv", "\n".join(["image,question,answer", *rows])),
    ]
    found = read_labels(files, [photos / "images"])
    assert by_name(found) == {
        "photo0.png": (["cat", "dog"], []),
        "photo1.png": (["cat"], ["dog"]),
        "photo2.png": (["van"], ["cat"]),
    }
    assert found.scenes[0].answered[0] == AnsweredQuestion("Is there a van in the image?", True)
    assert [len(scene.answered) for scene in found.scenes] == [2, 0, 0]
    assert found.counts["objects labelled both present and absent, taken as present"] == 2
    assert found.counts["rows left out because another label contradicts them"] == 3
    assert "b.csv: table of objects, for 2 photos" in stderr()


def test_photos_of_one_name_in_two_folders_are_never_confused(photos, other_photos, coco, tmp_path):
    roots = [shutil.copytree(root, tmp_path / name) for name, root in {"a": photos, "b": other_photos}.items()]
    folders = [root / "images" for root in roots]
    expected = by_content(coco) | by_content(read_labels([roots[1] / "instances.json"], folders[1:]))
    assert by_content(read_labels([root / "instances.json" for root in roots], folders[::-1])) == expected

    written(write_yolo(photos, tmp_path / "yolo") / "data.yaml", LISTED)  # whose own photos are not in b
    assert by_content(read_labels([tmp_path / "yolo", roots[1] / "instances.json"], folders[1:])) == expected

    with pytest.raises(ict.IctError, match=r"'photo0.png' in .* could be"):
        read_labels([write_table(photos, tmp_path / "t.csv")], folders)
    table = written(tmp_path / "t.csv", "image,objects\nb/images/photo0.png,dog\n")
    assert list(by_name(read_labels([table], folders))) == ["b/images/photo0.png"]


def test_questions_from_a_table_are_those_from_the_same_coco_file(photos, tmp_path):
    sources = {"coco": photos / "instances.json", "table": write_table(photos, tmp_path / "t.csv")}
    ours, theirs = (
        [file.read_text() for file in ict.questions(images=photos / "images", annotations=path, out=tmp_path / name)]
        for name, path in sources.items()
    )
    assert ours == theirs
    first, *_ = ict.questions(images=photos / "images", annotations=photos / "questions.jsonl", out=tmp_path / "rows")
    asked, given = (
        {(row["image"], row["text"], row["label"]) for row in map(json.loads, path.read_text().splitlines())}
        for path in (first, photos / "questions.jsonl")
    )
    assert asked == given
