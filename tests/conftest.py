import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import settings
from naive import chat_about, queries_for
from PIL import Image

import ict
from ict.checking import battery
from ict.settings import YES_NO_SUFFIX

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the models are tiny
NAMES = ["dog", "cat", "cup", "person", "car"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ICT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def stderr(capsys):
    """Gives what the command line would have shown there so far."""
    with ict.verbose():
        yield lambda: capsys.readouterr().err


@pytest.fixture
def no_float64_on_the_device():
    """Apple's GPUs have none, so a tensor must come from `.cpu()` before `.double()`. Gives the count of such calls."""

    class Guard(torch.overrides.TorchFunctionMode):
        on_host, conversions = None, 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.double:
                assert args[0] is self.on_host, "float64 on the device"
                self.conversions += 1
            result = function(*args, **kwargs or {})
            self.on_host = result if function is torch.Tensor.cpu else None
            return result

    with Guard() as guard:
        yield lambda: guard.conversions


@pytest.fixture(scope="session")
def data():
    if "ICT_TEST_DATA" not in os.environ:
        pytest.skip("ICT_TEST_DATA does not name a folder of public data")
    return Path(os.environ["ICT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A family's name -> the folder of its tiny model."""
    root = tmp_path_factory.mktemp("models")
    return cache(lambda family: str(tiny.build(family, root / family)))


@pytest.fixture(scope="session")
def model(models):
    return models("llava")


def make_photos(root, count, seed):
    """Blotchy photos in root/images, with instances.json and questions.jsonl."""
    rng, images, annotations, questions = np.random.default_rng(seed), [], [], []
    (root / "images").mkdir(parents=True)
    for index in range(count):
        name = f"photo{index}.png"
        pixels = rng.integers(0, 256, (12, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((96, 56), Image.Resampling.BICUBIC).save(root / "images" / name)
        images.append({"id": index, "file_name": name, "width": 96, "height": 56})
        for place, category in enumerate(rng.permutation(len(NAMES))[:4].tolist()):
            if place < 2:
                annotations.append({"image_id": index, "category_id": category, "bbox": [20 + 25 * place, 8, 24, 30]})
            text, label = f"Is there a {NAMES[category]} in the image?", "yes" if place < 2 else "no"
            questions.append({"question_id": len(questions) + 1, "image": name, "text": text, "label": label})
    categories = [{"id": index, "name": name} for index, name in enumerate(NAMES)]
    (root / "instances.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    (root / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))
    return root


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"), 8, 0)


@pytest.fixture(scope="session")
def other_photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("other"), 10, 1)


@pytest.fixture(scope="session")
def fit_options(model, photos):
    return {"model": model, "dtype": "float32", "images": photos / "images", "annotations": photos / "instances.json"}


@pytest.fixture(scope="session")
def fitted(fit_options, tmp_path_factory):
    """The run folder of a plain ICT fit that does steer."""
    out = tmp_path_factory.mktemp("fit")
    ict.fit(**fit_options, out=out, refine=False, k=4, alpha=2, beta=3)
    return out


@pytest.fixture(scope="session")
def answering_model(models, tmp_path_factory):
    """A tiny model with tiles whose every token is yes or no. However it is asked, a tenth of its answers are yes."""
    folder, vlm = tmp_path_factory.mktemp("answering"), ict.load(models("idefics3"), dtype="float32", device="cpu")
    engine, head = vlm.engine, vlm.model.get_output_embeddings()
    paths, ways = sorted(make_photos(tmp_path_factory.mktemp("sample"), 8, 2).glob("images/*")), []
    for tiles in (False, True):
        for text in ("Is there a {} in the image?" + YES_NO_SUFFIX, battery.PRESENCE + battery.YES_NO):
            with engine.tiling(tiles):
                chats = [chat_about(path, text.format(name)) for path in paths for name in NAMES]
                ways.append(engine.last_hidden(queries_for(engine, chats)))
    direction = torch.randn(ways[0].shape[1], generator=torch.Generator().manual_seed(0))
    for _ in range(20):
        too_high = torch.stack([(hidden @ direction).quantile(0.9) for hidden in ways])
        direction -= torch.linalg.pinv(torch.stack([hidden.mean(0) for hidden in ways])) @ too_high
    head.weight.data.zero_()
    head.weight.data[engine.format.yes], head.weight.data[engine.format.no] = direction, -direction
    vlm.model.save_pretrained(folder)
    vlm.processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def many_photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("many"), 40, 3)
