"""Every photo is used as it looks or counted as skipped, and none is taken for another."""

import json
import os

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from labelled import read_scenes
from PIL import Image
from skimage.io import imsave

import ict
from ict.data import names as names_module
from ict.data.categories import COCO_NAMES, as_words
from ict.data.folder import PhotoFolder
from ict.data.names import NameIndex
from ict.data.photos import Photo, read_photo
from ict.data.polling import drawn, rng_for

RAMP = np.tile(np.arange(256, dtype=np.uint8), (64, 1))


def fill(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RAMP).save(root / name, "PNG")
    return root


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("float32", 255), ("uint16", 4095), ("uint16", 65535)])
def test_deep_photos_keep_their_brightness(tmp_path, dtype, white):
    Image.fromarray((RAMP / 255 * white).astype(dtype)).save(tmp_path / "a.tif")
    assert np.array_equal(read_photo(tmp_path / "a.tif").open().convert("L"), RAMP)


def test_12_bit_colour_is_refused_rather_than_black(tmp_path):
    colour = np.stack([RAMP.astype(np.uint16)] * 3, -1)
    imsave(tmp_path / "full.tif", colour * 257)
    imsave(tmp_path / "dark.tif", colour * 16, check_contrast=False)
    assert np.array_equal(read_photo(tmp_path / "full.tif").open(), colour)
    with pytest.raises(ict.IctError, match="12-bit colour"):
        read_photo(tmp_path / "dark.tif")


def test_avif_jfif_and_heic_are_photos(tmp_path):
    image = Image.fromarray(RAMP).convert("RGB")
    image.save(tmp_path / "a.avif")
    image.save(tmp_path / "b.jfif")
    pillow_heif.from_pillow(image).save(tmp_path / "c.HEIC")
    shown = [read_photo(path).open() for path in PhotoFolder(tmp_path).paths.values()]
    assert len(shown) == 3 and all(np.allclose(photo.convert("L"), RAMP, atol=6) for photo in shown)
    for name in ("a.avif", "c.HEIC"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with pytest.raises(ict.IctError, match="not a whole photo"):
            read_photo(tmp_path / name)


def test_what_is_skipped_is_counted_with_its_reason(tmp_path, stderr):
    fill(tmp_path, "a.png", ".b.png", "c.CR2", "d.cr2", "notes.txt")
    (tmp_path / "gone.png").symlink_to("nowhere")
    folder = PhotoFolder(tmp_path)
    assert list(folder.paths) == ["a.png"]
    assert folder.skipped == {"hidden files": 1, "files in an unsupported format (.cr2)": 2, "broken links": 1}
    assert "(.cr2): 2" in stderr()


def test_links_are_followed_once(tmp_path):
    root = fill(tmp_path, "photos/z/a.png", "elsewhere/b.png", "beside.png") / "photos"
    for name, target in {
        "one": ".",
        "two": ".",
        "up": "..",
        "alias": "z",
        "more": "../elsewhere",
        "self": "self",
    }.items():
        (root / name).symlink_to(target)
    folder = PhotoFolder(root)
    assert list(folder.paths) == ["more/b.png", "z/a.png"] and folder.find("alias/a.png") == "z/a.png"


def test_icts_own_picture_is_no_photo_but_a_users_is(tmp_path):
    fill(tmp_path, "pairs.jpg", "run/mine.png", "replaced/pairs.jpg")
    Image.new("RGB", (780, 196)).save(tmp_path / "run/pairs.jpg")
    for name in ("run", "replaced"):
        (tmp_path / name / "pairs.json").write_text('{"pictured": []}')
    folder = PhotoFolder(tmp_path)
    assert list(folder.paths) == ["pairs.jpg", "replaced/pairs.jpg", "run/mine.png"]
    assert folder.skipped == {"pictures that ict wrote": 1}


def test_many_photos_of_one_stem_are_found_in_linear_time(monkeypatch):
    index, calls, fold = NameIndex((f"clip{n}/0001.jpg" for n in range(2000)), "x"), [], names_module._folded
    monkeypatch.setattr(names_module, "_folded", lambda name: calls.append(name) or fold(name))
    assert all(index.find(f"data/clip{n}/0001.png") == f"clip{n}/0001.jpg" for n in range(2000))
    assert len(calls) < 10 * 2000


def test_two_names_never_share_a_photo(tmp_path):
    folder = PhotoFolder(fill(tmp_path, "val/001.png") / "val")
    assert folder.find_all(["train/001.png", "val/001.png"]) == {"val/001.png": "001.png"}
    assert folder.find_all(["001.jpg", "001.png"]) == {"001.png": "001.png"}
    assert len(folder.find_all(["x/001.png", "001.PNG", "001"])) == 3
    with pytest.raises(ict.IctError, match="could be"):
        folder.find_all(["a/001.png", "b/001.png"])


def test_photos_of_one_stem_are_drawn_independently():
    chosen = drawn([f"clip{clip}/{frame}.jpg" for clip in range(30) for frame in range(10)], 0, 30)
    assert len({name.partition("/")[2] for name in chosen}) > 7


@given(st.sets(st.integers(0, 999)), st.integers(0, 9))
def test_photos_with_their_own_stems_are_drawn_by_stem(stems, seed):
    by_stem = sorted(stems, key=lambda stem: rng_for(str(stem), "order", seed).random())
    assert drawn((f"a/{stem}.png" for stem in stems), seed) == [f"a/{stem}.png" for stem in by_stem]


def test_a_photo_replaced_after_it_was_read_is_refused(tmp_path):
    photo = read_photo(fill(tmp_path, "a.png") / "a.png")
    Image.fromarray(255 - RAMP).save(photo.path)
    with pytest.raises(ict.IctError, match="has changed"):
        photo.open()


def test_an_image_in_memory_is_known_by_its_pixels():
    image = Image.fromarray(RAMP).convert("RGB")
    photo, twin = Photo.from_image(image), Photo.from_image(image.copy())
    image.paste("red", (0, 0, 1, 1))
    assert len({photo, twin, Photo.from_image(image)}) == 2 and np.array_equal(photo.open().convert("L"), RAMP)
    assert Photo.from_image(Image.new("L", (2, 3))) != Photo.from_image(Image.new("L", (3, 2)))


def labelled(root, names, image=None, bbox=(64, 16, 64, 16), file_name="a.png"):
    """The photo shows the second category."""
    fill(root / "images", file_name)
    categories = [{"id": key} | (name if isinstance(name, dict) else {"name": name}) for key, name in enumerate(names)]
    images = [{"id": 1} | (image or {"file_name": file_name})]
    annotations = [{"image_id": 1, "category_id": 1, "bbox": bbox}]
    (root / "c.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return root / "c.json", PhotoFolder(root / "images")


def test_roboflows_parent_category_is_no_object(tmp_path):
    names = [{"name": "objects", "supercategory": "none"}]
    names += [{"name": name, "supercategory": "objects"} for name in ("Dogs", "traffic_light")]
    (scene,), _ = read_scenes(*labelled(tmp_path, names))
    assert (list(scene.boxes), scene.absent) == (["dog"], ["traffic light"])


def test_names_become_words():
    expected = {"Buses": "bus", "FireHydrant": "fire hydrant", "hard-hats": "hard hat", "t-shirt": "t-shirt"}
    expected |= {"knives": "knife", "Puppies": "puppy", "cookies": "cookie", "People": "person", "taxis": "taxi"}
    expected |= {
        "bat_(animal)": "bat",
        "e\u0301clair": "\xe9clair",
        "bow_(weapon)": "bow (weapon)",
        "bow_(ribbon)": "bow (ribbon)",
    }
    expected |= {name: name for name in (*COCO_NAMES, "glasses", "cactus", "jeans", "lens", "gas")}
    assert as_words(expected) == expected


@pytest.mark.parametrize("size", [256, "256", "n/a", "0", 0, None, -1])
@pytest.mark.parametrize("bbox", [(64, 16, 64, 16), (0.25, 0.25, 0.25, 0.25)])
def test_boxes_in_pixels_or_fractions_with_any_recorded_size(tmp_path, size, bbox):
    image = {"file_name": "a.png", "width": size, "height": 64}
    (scene,), counts = read_scenes(*labelled(tmp_path, ["cat", "dog"], image, bbox))
    assert scene.boxes == {"dog": [(0.25, 0.25, 0.5, 0.5)]} and any("fractions" in key for key in counts) == (
        bbox[0] < 1
    )


def test_in_lvis_only_verified_objects_are_absent(tmp_path):
    image = {"coco_url": "http://host/val2017/a.png", "neg_category_ids": [2], "not_exhaustive_category_ids": [1]}
    (scene,), _ = read_scenes(*labelled(tmp_path, ["cat", "tea_pot", "bat_(animal)"], image))
    assert (list(scene.boxes), scene.absent, scene.partly_boxed) == (["tea pot"], ["bat"], {"tea pot"})


def test_a_latin_1_file_name_reaches_the_questions(tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    path, folder = labelled(tmp_path, ["cat", "dog"], file_name=name)
    files = ict.questions(images=folder.root, annotations=path, out=tmp_path / "out")
    assert folder.find(json.loads(files[0].read_text().splitlines()[0])["image"]) == name


@pytest.mark.parametrize("ledger", [True, False])
def test_running_questions_again_keeps_corrected_labels(tmp_path, ledger):
    path, folder = labelled(tmp_path, ["cat", "dog"])
    options = {"images": folder.root, "annotations": path, "out": tmp_path / "out"}
    file = ict.questions(**options)[0]
    if not ledger:
        (tmp_path / "out/.ict-written").unlink()
    original = file.read_text()
    file.write_text(corrected := original.replace('"no"', '"yes"'))
    with pytest.raises(ict.IctError, match="--replace"):
        ict.questions(**options)
    assert file.read_text() == corrected
    ict.questions(**options, replace=True)
    assert (file.read_text(), (tmp_path / "out/earlier/1" / file.name).read_text()) == (original, corrected)
