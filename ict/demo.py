"""The whole pipeline on photos that ict's dependencies ship."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from ict import api
from ict.data.objects import COCO_NAMES
from ict.data.polling import question_about
from ict.report.tables import Table
from ict.runs.files import write_bytes, write_lines, write_text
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


def _copy(package: str, name: str, folder: Path) -> str:
    write_bytes(folder / Path(name).name, files(package).joinpath(name).read_bytes())
    return Path(name).name


def demo(out: Path, show: Callable[[Table], None]) -> None:
    inputs = out / "inputs"
    for package, names in FITTED_ON.items():
        for name in names:
            _copy(package, name, inputs / "fit")
    write_text(inputs / "vocabulary.txt", "\n".join(COCO_NAMES + MORE_NAMES))
    questions = [
        {"image": _copy(*source, inputs / "test"), "text": question_about(name), "label": label}
        for source, sides in ASKED_ABOUT.items()
        for label, names in zip(("yes", "no"), sides, strict=True)
        for name in names
    ]
    write_lines(inputs / "demo.jsonl", ({"question_id": key, **row} for key, row in enumerate(questions, 1)))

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
    page = api.write_report([out / "pope", out / "fit"], out=out / "report.html")

    columns = {"unsteered": GREEDY, "this fit": results.main, "shipped steering": "shipped steering"}
    rows = [
        [
            row["text"],
            row["image"],
            row["label"],
            *(results.answers[method][index]["text"] for method in columns.values()),
        ]
        for index, row in enumerate(questions)
    ]
    show([["question", "photo", "truth", *columns], *rows])
    print("So few photos show the mechanics and prove no gain. The shipped steering was fitted on hundreds.")
    print(f"The pairs, the probe heat maps and the answers are in {page}")
