"""The whole pipeline on photos that ict's dependencies ship."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from ict import api
from ict.data.objects import COCO_NAMES
from ict.data.polling import question_about
from ict.report.tables import Table
from ict.runs.files import lines_text
from ict.runs.outputs import Destination
from ict.scoring.results import GREEDY

MODEL, DETECTOR, SHIPPED = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/owlvit-base-patch32", "smolvlm-256m"
FITTED_ON = {
    "skimage": [
        f"data/{name}"
        for name in ("astronaut.png", "camera.png", "chelsea.png", "coins.png", "horse.png", "rocket.jpg")
    ],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}
MORE_NAMES = ["rocket", "flag", "helmet", "camera", "tripod", "coin", "flower", "tower", "tree"]
# Other photos, with what is and is not in them. These labels are model-labelled.
ASKED_ABOUT = {
    ("skimage", "data/coffee.png"): (["cup", "spoon", "table"], ["fork", "cake"]),
    ("skimage", "data/motorcycle_left.png"): (["motorcycle", "bench", "box"], ["person", "car"]),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"): (["person", "tie", "flag"], ["chair", "book"]),
}


def _write_inputs(folder: Path, replace: bool) -> list[dict[str, str]]:
    """The photos, the detector's vocabulary and the questions, which are also returned."""
    questions = [
        {"image": Path(path).name, "text": question_about(name), "label": label}
        for (_, path), sides in ASKED_ABOUT.items()
        for label, names in zip(("yes", "no"), sides, strict=True)
        for name in names
    ]
    contents = {
        "vocabulary.txt": "\n".join(COCO_NAMES + MORE_NAMES).encode(),
        "demo.jsonl": lines_text({"question_id": key, **row} for key, row in enumerate(questions, 1)).encode(),
    }
    photos = {
        "fit": [(package, path) for package, paths in FITTED_ON.items() for path in paths],
        "test": [*ASKED_ABOUT],
    }
    for use, sources in photos.items():
        contents |= {
            f"{use}/{Path(path).name}": files(package).joinpath(path).read_bytes() for package, path in sources
        }
    destination = Destination(folder)
    destination.reserve([name for name, data in contents.items() if not destination.holds(name, data)], replace)
    for name, data in contents.items():
        destination.write(name, data)
    return questions


def demo(out: Path, show: Callable[[Table], None], replace: bool = False) -> None:
    inputs = out / "inputs"
    questions = _write_inputs(inputs, replace)
    api.fit(
        model=MODEL,
        tiles=False,
        images=inputs / "fit",
        detector=DETECTOR,
        vocabulary=inputs / "vocabulary.txt",
        alpha=1,  # two held-out photos are too few to choose the strengths on
        beta=0.5,
        refine=True,
        epochs=2,
        tiled_photos=0,
        out=out / "fit",
        replace=True,
    )
    methods = {"shipped steering": {"steering": SHIPPED}}
    results = api.evaluate(
        "pope",
        inputs / "demo.jsonl",
        images=inputs / "test",
        steering=out / "fit",
        methods=methods,
        out=out / "pope",
        replace=True,
    ).results
    page = api.write_report([out / "pope", out / "fit"], out=out / "report.html", replace=replace)

    columns = {"unsteered": GREEDY, "this fit": results.main, "shipped steering": "shipped steering"}
    rows = [
        [
            row["text"],
            row["image"],
            row["label"],
            *(results.responses[method][index].text for method in columns.values()),
        ]
        for index, row in enumerate(questions)
    ]
    show([["question", "photo", "truth", *columns], *rows])
    print("So few photos show the mechanics and prove no gain. The shipped steering was fitted on hundreds.")
    print(f"The pairs, the probe heat maps and the answers are in {page}")
