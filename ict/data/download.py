"""Benchmarks and calibration photos from their public homes, resumably."""

import json
import random
import re
import shutil
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Any
from urllib.parse import quote

from ict.data.coco import without_masks
from ict.data.questions import SPLITS, read_questions
from ict.errors import IctError
from ict.runs import workers
from ict.runs.files import json_text
from ict.runs.folder import locked
from ict.runs.outputs import EARLIER, Destination, check_folder
from ict.settings import DownloadSettings

GITHUB = "https://raw.githubusercontent.com"
COCO = "https://s3.amazonaws.com/images.cocodataset.org"  # COCO's own name has no valid certificate
GENOME = "https://cs.stanford.edu/people/rak248"  # GQA's photos are Visual Genome's, in two folders
HUB = "https://huggingface.co"
MME = "lmms-lab-encoder/MME"
ARCHIVE = "annotations_trainval2014.zip"
QUESTIONS = {
    "pope-coco": f"{GITHUB}/RUCAIBox/POPE/main/output/coco/coco_pope_{{}}.json",
    "pope-aokvqa": f"{GITHUB}/RUCAIBox/POPE/main/output/seem/aokvqa/aokvqa_pope_seem_{{}}.json",
    "pope-gqa": f"{GITHUB}/RUCAIBox/POPE/main/output/seem/gqa/gqa_pope_seem_{{}}.json",
    "repope": f"{GITHUB}/YanNeu/RePOPE/main/annotations/coco_repope_{{}}.json",
}


class Fetcher:
    def __init__(self, settings: DownloadSettings) -> None:
        self.mirror, self.replace = settings.mirror, settings.replace
        self.destination = Destination(settings.out)
        self.kept: list[str] = []  # files that were there, and that ict has no record of
        self._writing = Lock()

    def fetch(self, urls: Sequence[str], folder: str = "") -> Path:
        """From the first URL that has it, unless a file of that name is there. `folder` is below the destination."""
        name = PurePosixPath(folder, urls[0].rpartition("/")[2]).as_posix()
        path = self.destination.folder / name
        if self.destination.is_ours(name):
            return path
        if path.is_file() and not self.replace:
            self.kept.append(name)
            return path
        with self._writing:
            self.destination.reserve([name], self.replace)
        part = path.with_name(f".{path.name}.part")
        part.parent.mkdir(parents=True, exist_ok=True)
        self._receive(urls, part)
        with self._writing:
            self.destination.write(name, part.read_bytes())
        part.unlink()
        return path

    def _receive(self, urls: Sequence[str], part: Path) -> None:
        """A part goes on where it stopped."""
        url = f"{self.mirror.rstrip('/')}/{urls[0].removeprefix('https://')}" if self.mirror else urls[0]
        have = part.stat().st_size if part.exists() else 0
        try:
            request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
            with urllib.request.urlopen(request, timeout=60) as response:
                with part.open("ab" if response.status == 206 else "wb") as file:
                    shutil.copyfileobj(response, file)
                if response.length:
                    raise HTTPException(f"the connection closed {response.length:,} bytes early")
        except (OSError, HTTPException, ValueError) as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else None
            if status == 416:  # the part does not fit the server's file
                part.unlink()
                return self._receive(urls, part)
            if status == 404 and urls[1:]:
                return self._receive(urls[1:], part)
            raise IctError(f"Cannot download {url}: {error}. Run the command again to resume.") from error
        return None

    def photos(self, names: Sequence[str]) -> None:
        def urls(name: str) -> list[str]:
            if name.startswith("COCO_"):
                return [f"{COCO}/{quote(name.split('_')[1], '')}/{quote(name, '')}"]
            return [f"{GENOME}/{part}/{quote(name, '')}" for part in ("VG_100K", "VG_100K_2")]

        with ThreadPoolExecutor(8) as pool:
            fetched = pool.map(lambda name: self.fetch(urls(name), "images"), names)
            list(workers.progress(fetched, len(names), "Photos"))


def download(settings: DownloadSettings) -> Path:
    if settings.mirror and not re.match(r"(https?|file)://", settings.mirror):
        raise IctError(
            f"--mirror must be a URL that starts with http://, https:// or file://, not {settings.mirror!r}."
        )
    with locked(settings.out):
        fetcher = Fetcher(settings)
        if settings.name != "mme":
            check_folder(settings.out / "images")
        if settings.name in QUESTIONS:
            files = [fetcher.fetch([QUESTIONS[settings.name].format(split)]) for split in SPLITS]
            names = {q.image for file in files for found in read_questions(file).values() for q in found}
            fetcher.photos(sorted(names))
        elif settings.name == "mme":
            _mme(fetcher)
        else:
            _coco_sample(settings, fetcher)
    if fetcher.kept:
        workers.say(
            f"Kept {len(fetcher.kept):,} files that were there already, such as {min(fetcher.kept)}. "
            f"--replace moves them to {settings.out / EARLIER} and downloads them."
        )
    return settings.out


def _mme(fetcher: Fetcher) -> None:
    listing = fetcher.fetch([f"{HUB}/api/datasets/{MME}/tree/main/data"], ".listing")
    try:
        files = [entry["path"] for entry in json.loads(listing.read_bytes()) if entry["path"].endswith(".parquet")]
    except (ValueError, KeyError, TypeError, AttributeError):
        files = []
    if not files:
        listing.unlink()
        raise IctError(f"The server lists no parquet files for {MME}. Check the connection or --mirror, and run again.")
    for name in workers.progress(files, len(files), "Files"):
        fetcher.fetch([f"{HUB}/datasets/{MME}/resolve/main/{name}"])


def _annotations(archive: Path, member: str) -> Any:
    try:
        with zipfile.ZipFile(archive) as files, files.open(member) as source:
            return json.load(source, object_hook=without_masks)
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        raise IctError(f"{archive} is damaged ({error}). Delete it and run the command again.") from error


def _coco_sample(settings: DownloadSettings, fetcher: Fetcher) -> None:
    """CHAIR draws from val2014, as POPE does. Calibration draws from train2014, which shares no photo with it."""
    chair, destination = settings.name == "chair", fetcher.destination
    kinds = ("instances", "captions") if chair else ("instances",)
    if not (settings.out / ARCHIVE).exists():  # beside the archive, a file may be one that ict 0.2.0 wrote unrecorded
        destination.reserve([f"{kind}.json" for kind in kinds], settings.replace)
    archive = fetcher.fetch([f"{COCO}/annotations/{ARCHIVE}"])
    ids: set[int] = set()
    for kind in kinds:
        data = _annotations(archive, f"annotations/{kind}_{'val' if chair else 'train'}2014.json")
        if not ids:
            annotated = sorted({item["image_id"] for item in data["annotations"]})
            ids = set(random.Random(0).sample(annotated, len(annotated))[: settings.limit])
        data["images"] = [image for image in data["images"] if image["id"] in ids]
        data["annotations"] = [item for item in data["annotations"] if item["image_id"] in ids]
        path, content = settings.out / f"{kind}.json", json_text(data).encode()
        if not (path.is_file() and path.read_bytes() == content):
            destination.reserve([path.name], settings.replace)
        destination.write(path.name, content)
    if chair:
        fetcher.fetch([f"{GITHUB}/LisaAnne/Hallucination/master/data/synonyms.txt"])
    fetcher.photos([image["file_name"] for image in data["images"]])
