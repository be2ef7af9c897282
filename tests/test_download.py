"""Downloads, against a server on this machine."""

import io
import json
import zipfile

import pytest
from server import serve

import ict


@pytest.fixture
def mirror():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for name in ("instances_train2014", "instances_val2014", "captions_val2014"):
            images = [{"id": i, "file_name": f"COCO_{name.split('_')[1]}_{i}.jpg"} for i in range(9)]
            files.writestr(
                f"annotations/{name}.json",
                json.dumps({"images": images, "annotations": [{"image_id": i} for i in range(9)]}),
            )
    requests = []

    def respond(request):
        path, start = request.path, int(request.headers.get("Range", "bytes=0-")[6:-1])
        image = "7.jpg" if "gqa" in path else "COCO_val2014_1.jpg"
        body = (
            json.dumps({"question_id": 1, "image": image, "text": "?", "label": "no"}).encode()
            if path.endswith(".json")
            else path.encode()
        )
        body = {"zip": archive.getvalue(), "ata": b'[{"path": "data/test-0.parquet"}]'}.get(path[-3:], body)
        requests.append((path, start))
        cut = path.endswith(".zip") and not start
        return 404 if "/VG_100K/" in path else 206 if start else 200, body[start:], 100 if cut else None

    with serve(respond) as url:
        yield url, requests


@pytest.mark.parametrize(("name", "count"), [("calibration", 4), ("chair", 4)])
def test_a_broken_download_resumes_where_it_stopped(mirror, tmp_path, name, count):
    url, requests = mirror
    with pytest.raises(ict.IctError, match="resume"):
        ict.download(name, out=tmp_path, limit=count, mirror=url)
    for _ in range(2):
        ict.download(name, out=tmp_path, limit=count, mirror=url)
    assert requests[1] == (requests[0][0], 100) and len(set(requests)) == len(requests)
    listed = {image["file_name"] for image in json.loads((tmp_path / "instances.json").read_text())["images"]}
    assert listed == {path.name for path in (tmp_path / "images").iterdir()} and len(listed) == count
    assert all(("train2014" in photo) == (name == "calibration") for photo in listed)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("pope-coco", "images/COCO_val2014_1.jpg"),
        ("pope-aokvqa", "aokvqa_pope_seem_random.json"),
        ("pope-gqa", "images/7.jpg"),
        ("repope", "coco_repope_popular.json"),
        ("mme", "test-0.parquet"),
    ],
)
def test_each_benchmark_downloads(mirror, tmp_path, name, file):
    assert (ict.download(name, out=tmp_path, mirror=mirror[0]) / file).stat().st_size


def test_mme_comes_from_its_new_home(mirror, tmp_path):
    ict.download("mme", out=tmp_path, mirror=mirror[0])
    assert ["/lmms-lab-encoder/MME/" in path for path, _ in mirror[1]] == [True, True]


def test_a_users_annotations_stop_the_download_before_it_starts(mirror, tmp_path):
    url, requests = mirror
    options, mine = {"out": tmp_path, "limit": 2, "mirror": url}, tmp_path / "instances.json"
    mine.write_text("mine")
    with pytest.raises(ict.IctError, match="--replace"):
        ict.download("calibration", **options)
    assert (requests, mine.read_text()) == ([], "mine")
    with pytest.raises(ict.IctError, match="resume"):
        ict.download("calibration", **options, replace=True)
    ict.download("calibration", **options)
    assert (tmp_path / "earlier/1/instances.json").read_text() == "mine"
    (tmp_path / ".ict-written").unlink()  # as ict 0.2.0 leaves a folder
    count = len(requests)
    ict.download("calibration", **options)
    assert len(requests) == count
    mine.write_text("corrected")
    with pytest.raises(ict.IctError, match="has changed"):
        ict.download("calibration", **options)
    assert mine.read_text() == "corrected"


def test_a_users_photo_is_kept_or_moved_aside(mirror, tmp_path, stderr):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/7.jpg").write_text("mine")
    ict.download("pope-gqa", out=tmp_path, mirror=mirror[0])
    assert (tmp_path / "images/7.jpg").read_text() == "mine" and "images/7.jpg" in stderr()
    ict.download("pope-gqa", out=tmp_path, mirror=mirror[0], replace=True)
    assert (tmp_path / "earlier/1/images/7.jpg").read_text() == "mine" != (tmp_path / "images/7.jpg").read_text()
