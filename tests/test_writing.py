"""ict replaces only what it wrote itself and nobody has changed since."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ict
from ict.demo import demo
from ict.runs.outputs import Destination


@pytest.fixture
def evaluate(fitted, other_photos, tmp_path):
    options = {"images": other_photos / "images", "steering": fitted, "max_new_tokens": 1, "limit": 2}
    return lambda **more: ict.evaluate("pope", other_photos / "questions.jsonl", **options | {"out": tmp_path} | more)


@given(
    st.lists(st.tuples(st.sampled_from(["user", "ict", "ict --replace", "tidy"]), st.sampled_from("ab")), max_size=12)
)
def test_nothing_that_a_user_wrote_is_ever_lost(tmp_path_factory, actions):
    folder, precious, theirs = tmp_path_factory.mktemp("out"), {}, set()
    for number, (who, name) in enumerate(actions):
        if who == "user":
            precious = {text: place for text, place in precious.items() if place != name} | {f"mine {number}": name}
            (folder / name).write_text(f"mine {number}")
            theirs.add(name)
        elif who == "tidy" and (first := min(folder.glob("earlier/*"), default=None)):
            precious = {t: p for t, p in precious.items() if t not in [file.read_text() for file in first.iterdir()]}
            shutil.rmtree(first)
        elif who == "ict" and name in theirs:
            with pytest.raises(ict.IctError, match="--replace"):
                Destination(folder).reserve([name])
        elif who != "tidy":
            destination = Destination(folder)
            destination.reserve([name], replace=who != "ict")
            assert destination.write(name, f"result {number}").read_text() == f"result {number}"
            precious = {text: None if place == name else place for text, place in precious.items()}
            theirs.discard(name)
    assert precious.keys() <= {path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_replace_never_reuses_the_number_of_an_earlier_folder(evaluate, tmp_path):
    for suffix in ("a", "b", "c"):
        evaluate(suffix=suffix, replace=True)
    shutil.rmtree(tmp_path / "earlier/1")
    evaluate(suffix="d", replace=True)
    suffixes = [
        json.loads(path.read_text())["settings"]["suffix"] for path in sorted(tmp_path.glob("earlier/*/run.json"))
    ]
    assert suffixes == ["b", "c"]


def test_another_row_of_the_same_table_does_not_replace_the_main_answers(evaluate, tmp_path):
    evaluate()
    answers = (tmp_path / "questions.answers.jsonl").read_text()
    with pytest.raises(ict.IctError, match="main method"):
        evaluate(part="image")
    assert (tmp_path / "questions.answers.jsonl").read_text() == answers


@pytest.mark.parametrize("name", ["metrics.json", "methods/00-greedy/metrics.json", "run.json"])
def test_an_edited_result_stops_the_run_and_is_kept(evaluate, tmp_path, name):
    evaluate()
    evaluate()
    assert not (tmp_path / "earlier").exists()
    (tmp_path / name).write_text("mine")
    with pytest.raises(ict.IctError, match="has changed since ict wrote it"):
        evaluate()
    evaluate(replace=True)
    assert (tmp_path / "earlier/1" / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["options.json", "run.json", "steering.safetensors"])
@pytest.mark.parametrize("content", ['{"lr": 1}', "[1]", "not JSON"])
def test_a_users_file_stops_a_fit_before_its_work(fit_options, tmp_path, monkeypatch, name, content):
    monkeypatch.setattr("ict.fitting.split_photos", None)
    (tmp_path / name).write_text(content)
    with pytest.raises(ict.IctError, match=f"{name} exists, and ict did not write it"):
        ict.fit(**fit_options, out=tmp_path)
    with pytest.raises(ict.IctError, match="not a run folder|not valid JSON"):
        ict.write_report(tmp_path, out=tmp_path / "r.html")
    assert (tmp_path / name).read_text() == content


def test_a_report_keeps_a_table_that_was_edited(fitted, tmp_path):
    ict.write_report(fitted, out=tmp_path / "r.html")
    (tmp_path / "r.md").write_text("mine")
    with pytest.raises(ict.IctError, match="r.md has changed"):
        ict.write_report(fitted, out=tmp_path / "r.html")
    ict.write_report(fitted, out=tmp_path / "r.html", replace=True)
    assert [path.read_text() for path in tmp_path.glob("earlier/*/*")] == ["mine"]


def test_the_demo_keeps_a_users_vocabulary(tmp_path):
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs/vocabulary.txt").write_text("mine")
    with pytest.raises(ict.IctError, match="vocabulary.txt exists"):
        demo(tmp_path, print)
    assert (tmp_path / "inputs/vocabulary.txt").read_text() == "mine"


def test_a_destination_below_a_file_is_refused_before_the_questions_are_read(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(ict.IctError, match="file is not a folder"):
        ict.evaluate("pope", "missing.jsonl", out=tmp_path / "file/run")


def test_a_recipes_home_folder_is_the_users(fitted, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.toml").write_text(f'[[step]]\ndo = "report"\nfolders = "{fitted}"\nout = "~/x.html"')
    assert ict.run("r.toml") == [tmp_path / "home/x.html"] and not (tmp_path / "~").exists()


def test_mistakes_in_arguments_are_reported_before_torch_is_imported(photos, tmp_path):
    images, questions = str(photos / "images"), str(photos / "questions.jsonl")
    calls = [
        "fit(model='m', images='missing', out='run')",
        f"fit(images={images!r}, out='run')",
        f"fit(model='m', images={images!r}, start='missing', out='run')",
        f"evaluate('pope', 'missing.jsonl', images={images!r}, model='m', out='run')",
        f"evaluate('pope', {questions!r}, images={images!r}, out='run')",
        f"ask({images + '/photo0.png'!r}, 'Why?')",
        "caption('missing', 'out.jsonl', model='m')",
        f"check('missing', images={images!r})",
        "calibrate('smolvlm-256m', 'missing.jsonl', false_yes=0.1, out='a')",
        "transfer('missing', model='m', out='a')",
        "export('smolvlm-256m', 'out', threshold='bold')",
        "export('missing', 'out')",
    ]
    lines = [
        f"with pytest.raises(ict.IctError): ict.{call}\nassert 'torch' not in sys.modules, {call!r}" for call in calls
    ]
    subprocess.run([sys.executable, "-c", "\n".join(["import ict, pytest, sys", *lines])], cwd=tmp_path, check=True)
