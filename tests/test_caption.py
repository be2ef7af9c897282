"""`ict caption`."""

import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
from naive import stock_of
from PIL import Image

import ict
from ict.evaluation import captioning
from ict.scoring.results import Response


@pytest.fixture
def options(model, other_photos, tmp_path):
    images = shutil.copytree(other_photos / "images", tmp_path / "photos")
    return {"model": model, "dtype": "float32", "max_new_tokens": 3, "images": images, "out": tmp_path / "c.jsonl"}


@pytest.fixture
def stub(monkeypatch):
    """In the place of the model: a photo's caption is its hash, repeated."""

    class Stub:
        seen, repeats, before = [], 1, staticmethod(lambda photo: None)

        def __call__(self, batches):
            for chats in batches:
                photos = [chat.views[0].photo for chat in chats]
                for photo in photos:
                    self.before(photo)
                self.seen += [photo.name for photo in photos]
                yield [[Response(photo.digest * self.repeats) for photo in photos]]

    monkeypatch.setattr(captioning.Captioner, "_answerer", Stub())
    monkeypatch.setattr(captioning, "CPU_BATCH", 4)
    monkeypatch.setattr(captioning, "GENERATED_CHATS", 4)
    return captioning.Captioner._answerer


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_captions_are_the_stock_models_and_a_bad_photo_is_listed(model, options):
    (options["images"] / "cut.png").write_bytes((options["images"] / "photo0.png").read_bytes()[:200])
    done, stock = ict.caption(prompt="Describe it", **options), stock_of(model)
    names = [f"photo{n}.png" for n in range(10)]
    texts = [stock.generate(stock.inputs(options["images"] / name, "Describe it"), 3)[0] for name in names]
    assert rows(done.path) == [{"image": name, "text": text} for name, text in zip(names, texts, strict=True)]
    (listed,) = rows(done.path.with_name("c.skipped.jsonl"))
    assert listed["image"] == "cut.png" and "not a whole photo" in listed["error"] and done.count == 10


def test_only_unfinished_new_and_changed_photos_are_described(stub, options):
    def kill(photo):
        if photo.name == "photo5.png":
            raise KeyboardInterrupt

    stub.before = kill
    with pytest.raises(KeyboardInterrupt):
        ict.caption(**options)
    (part,) = options["out"].parent.glob(".c.jsonl.work/stages/*/*.jsonl")
    part.write_bytes(part.read_bytes()[:-5])
    stub.before, stub.seen = lambda photo: None, []
    assert ict.caption(**options).new == 7 and stub.seen == [f"photo{n}.png" for n in range(3, 10)]
    before, stub.seen, images = rows(options["out"]), [], options["images"]
    Image.new("RGB", (9, 9), "red").save(images / "photo1.png")
    Image.new("RGB", (9, 9), "blue").save(images / "z.png")
    (images / "photo9.png").unlink()
    after = rows(ict.caption(**options).path)
    assert stub.seen == ["photo1.png", "z.png"] and after[2:9] == before[2:9] and after[1] != before[1]
    assert [row["image"] for row in after[8:]] == ["photo8.png", "z.png"]


def test_a_photo_that_the_model_refuses_is_skipped_but_a_broken_model_is_an_error(stub, options):
    def refuse(photo):
        if photo.name.startswith(start):
            raise ValueError("too narrow")

    stub.before, start = refuse, "photo2"
    done = ict.caption(**options)
    assert list(done.skipped) == ["photo2.png"] and len(rows(done.path)) == 9
    start = ""
    with pytest.raises(ValueError, match="^too narrow"):
        ict.caption(**options)


@pytest.mark.parametrize(
    "change", [{"prompt": "Why?"}, {"system": "Hi"}, {"max_new_tokens": 9}, {"sample": True}, {"dtype": "bfloat16"}]
)
def test_other_settings_neither_reuse_nor_overwrite_captions(change, stub, options, tmp_path):
    first = ict.caption(**options).path.read_text()
    with pytest.raises(ict.IctError, match="other settings"):
        ict.caption(**options | change)
    assert ict.caption(**options | change, replace=True).new == 10
    assert (tmp_path / "earlier/1/c.jsonl").read_text() == first


def test_a_users_or_an_edited_file_is_kept(stub, options, tmp_path):
    for number, message in enumerate(("ict did not write it", "has changed since"), 1):
        options["out"].write_text("mine")
        with pytest.raises(ict.IctError, match=message):
            ict.caption(**options)
        ict.caption(**options, replace=True)
        assert (tmp_path / f"earlier/{number}/c.jsonl").read_text() == "mine"


def test_captions_are_not_held_in_memory(stub, options):
    for number in range(190):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(options["images"] / f"{number}.png")
    ict.caption(**options | {"out": options["out"].with_name("warm.jsonl")})
    stub.repeats = 5000
    tracemalloc.start()
    ict.caption(**options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < options["out"].stat().st_size / 5


def test_a_recipe_captions(stub, options, tmp_path):
    lines = [f"{name} = {json.dumps(value, default=str)}" for name, value in options.items()]
    (tmp_path / "r.toml").write_text("\n".join(["[[step]]", 'do = "caption"', *lines]))
    assert [done.count for done in ict.run(tmp_path / "r.toml")] == [10]
