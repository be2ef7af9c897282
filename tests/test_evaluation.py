"""Evaluation runs, their controls, the report and the commands."""

import csv
import html
import json
import shutil

import pytest
from naive import stock_of
from PIL import Image
from typer.testing import CliRunner

import ict
from ict.cli.main import app
from ict.recipes import read_recipe

MARKUP = "<img src=x onerror=alert(1)> $x_{1} \\input{a} 5% [b]"


@pytest.fixture
def options(other_photos, tmp_path):
    return {"images": other_photos / "images", "dtype": "float32", "max_new_tokens": 3, "out": tmp_path / "run"}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_eval_pope_writes_stock_answers_and_scores_that_score_pope_repeats(model, fitted, other_photos, tmp_path):
    questions = other_photos / "questions.jsonl"
    shown = command(
        "eval",
        "pope",
        questions,
        "--images",
        other_photos / "images",
        "--steering",
        fitted,
        "--dtype",
        "fp32",
        "--max-new-tokens",
        3,
        "--suffix",
        " Yes?",
        "--out",
        tmp_path,
    )
    assert all(row in shown for row in ("greedy", "yes-bias", "ICT, image level", "ICT, object level", "vs yes-bias"))
    answers, stock = tmp_path / "questions.answers.jsonl", stock_of(model)
    for answer in map(json.loads, answers.read_text().splitlines()[:6]):
        assert list(answer) == ["question_id", "image", "prompt", "text", "margin"] and answer["prompt"].endswith(
            "image? Yes?"
        )
        inputs = stock.inputs(other_photos / "images" / answer["image"], answer["prompt"])
        assert answer["text"] == stock.contrast([inputs], 3, ict.Steering.load(fitted))
    assert (
        json.loads(command("score", "pope", questions, answers, "--json"))
        == json.loads((tmp_path / "metrics.json").read_text())["questions"]
    )


def test_the_yes_bias_comes_from_calibration_unless_the_prompt_differs(fitted, other_photos, options):
    same = ict.evaluate("pope", other_photos / "questions.jsonl", steering=fitted, **options).results
    assert same.methods["yes-bias"] == {
        "bias": ict.Steering.load(fitted).card.yes_bias,
        "tuned on": "the calibration photos",
    }
    with pytest.raises(ict.IctError, match="other settings"):
        ict.evaluate("pope", other_photos / "questions.jsonl", steering=fitted, suffix="", **options)
    other = ict.evaluate(
        "pope", other_photos / "questions.jsonl", steering=fitted, suffix="", replace=True, **options
    ).results
    assert (
        "four fifths" in other.methods["yes-bias"]["tuned on"] and (options["out"] / "earlier/1/metrics.json").exists()
    )


def test_a_renamed_re_encoded_calibration_photo_is_refused(fitted, photos, options, tmp_path):
    Image.open(photos / "images/photo3.png").resize((192, 112)).save(tmp_path / "new.jpg", quality=70)
    (tmp_path / "q.csv").write_text("id,image,question,answer\n1,new.jpg,Is there a dog in the image?,yes\n")
    options |= {"images": tmp_path, "steering": fitted}
    with pytest.raises(ict.IctError, match=r"(?s)fitted on 1 of these.*new.jpg"):
        ict.evaluate("pope", tmp_path / "q.csv", **options)
    assert ict.evaluate("pope", tmp_path / "q.csv", allow_overlap=True, **options).metrics["q"]["n"] == 1


def test_missing_photos_and_models_are_told_plainly(model, other_photos, options, tmp_path):
    with pytest.raises(ict.IctError, match=r"(?s)10 photos are missing.*questions, line 4: photo0.png"):
        ict.evaluate("pope", other_photos / "questions.jsonl", model="never/loaded", **options | {"images": tmp_path})
    with pytest.raises(ict.IctError, match="Cannot load the model"):
        ict.evaluate("pope", other_photos / "questions.jsonl", model=tmp_path / "no/such/folder", **options)
    with pytest.raises(ict.IctError, match="did you mean contrast"):
        ict.evaluate("pope", other_photos / "questions.jsonl", model=model, contrasts=["noise"], **options)


def test_a_report_has_every_benchmark_control_and_analysis(fitted, other_photos, options, tmp_path):
    also = [
        "random-heads",
        "random-directions",
        "sampling",
        "cutoff",
        "subsets",
        "fusions",
        "noise-steps",
        "downsample-ratios",
    ]
    options |= {"steering": fitted, "max_new_tokens": 1}
    pope = ict.evaluate(
        "pope", other_photos / "questions.jsonl", contrast=["noise", "no-image"], also=also, seeds=2, limit=3, **options
    )
    assert {
        "random heads, seed 1",
        "sampling, seed 0",
        "ICT + noise",
        "ICT + noise + no-image (pdd)",
        "downsample by 8",
    } <= set(pope.results.methods)
    for subtask in ("existence", "count", "OCR"):
        shutil.copytree(other_photos / "images", tmp_path / "mme" / subtask)
        (tmp_path / "mme" / subtask / "photo1.txt").write_text("A dog?\tYes\nA cat?\tNo\n")
    images = options.pop("images")
    mme = ict.evaluate("mme", tmp_path / "mme", **options | {"out": tmp_path / "mme-run"})
    assert ict.score_mme(tmp_path / "mme-run")["OCR"] == mme.metrics["OCR"]["score"]
    (tmp_path / "objects.json").write_text(json.dumps({f"photo{index}": ["dog"] for index in range(10)}))
    (tmp_path / "synonyms.txt").write_text("dog\ncat\n")
    truth = {"objects": tmp_path / "objects.json", "synonyms": tmp_path / "synonyms.txt"}
    chair = ict.evaluate(
        "chair", images=images, opera=True, **truth, **options | {"out": tmp_path / "chair", "max_new_tokens": 4}
    )
    assert ict.score_chair(tmp_path / "chair/chair.answers.jsonl", *truth.values()) == chair.metrics["chair"]
    command("report", tmp_path / "run", tmp_path / "mme-run", tmp_path / "chair", fitted, "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    parts = (
        "ROC curves",
        "by subtask",
        "CHAIR_i",
        "Probes of the object level",
        "revised wrongly",
        "Jaccard",
        "by its strength",
        "Views: trusted",
    )
    assert all(part in page for part in parts) and "http" not in page.replace("http-equiv", "").split("base64")[0]


def test_markup_stays_text_in_the_page_and_the_tables(model, other_photos, options, tmp_path):
    shutil.copy(other_photos / "images/photo0.png", tmp_path / "<b>&.png")
    (tmp_path / "<i>.jsonl").write_text(json.dumps({"id": 1, "image": "<b>&.png", "text": MARKUP, "label": "yes"}))
    methods = {"=" + MARKUP: {"contrast": "noise"}}
    ict.evaluate("pope", tmp_path / "<i>.jsonl", model=model, methods=methods, **options | {"images": tmp_path})
    (path,) = (tmp_path / "run/methods").glob("00-*/*.jsonl")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"text": "<script>no</script>"}))
    page = ict.write_report(tmp_path / "run", out=tmp_path / "r.html").read_text()
    assert not any(raw in page for raw in ("<img src=x", "<script", "<b>&.", "<i>"))
    assert all(text in html.unescape(page) for text in (MARKUP, "<script>no</script>", "<b>&.png"))
    assert "'=" + MARKUP in [row[1] for row in csv.reader((tmp_path / "r.csv").read_text().splitlines())]
    assert r"\$x\_\{1\} \textbackslash{}input\{a\} 5\% {[}b{]}" in (tmp_path / "r.tex").read_text()
    assert r"\<img src=x" in (tmp_path / "r.md").read_text()


def test_sections_of_one_kind_are_told_apart_by_their_runs(model, other_photos, options, tmp_path):
    runs = {tmp_path / "short": " Be brief.", tmp_path / "long": " Explain."}
    for out, suffix in runs.items():
        given = options | {"out": out, "suffix": suffix, "limit": 2}
        ict.evaluate("pope", other_photos / "questions.jsonl", model=model, **given)
    page = ict.write_report(list(runs), out=tmp_path / "r.html").read_text()
    assert "(short)</a>" in page and "(long)</a>" in page


def test_a_report_does_not_overwrite_other_files(fitted, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(ict.IctError, match="README.md exists"):
        ict.write_report(fitted, out=tmp_path / "README.html")


def test_a_recipe_runs_its_steps_and_refuses_unknown_keys_before_any(model, photos, tmp_path):
    recipe = tmp_path / "recipe.toml"
    text = f"""
        vars = {{ out = "nowhere", sizes = [{{ k = 1 }}, {{ k = 2 }}] }}
        [[step]]
        do = "fit"
        each = ["$sizes"]
        model = "{model}"
        images = "{photos}/images"
        annotations = "{photos}/instances.json"
        k = "$k"
        alpha = 1
        beta = 0
        out = "${{out}}/k${{k}}"
    """
    recipe.write_text(text + '[[step]]\ndo = "report"\nfolder = "x"')
    with pytest.raises(ict.IctError, match=r"(?s)step 2.*folder: unknown option; did you mean folders"):
        ict.run(recipe, out=str(tmp_path))
    assert not (tmp_path / "k1").exists()
    recipe.write_text(text)
    command("run", recipe, "--set", f"out={tmp_path}")
    assert "K = 2, alpha = 1, beta = 0" in command("inspect", tmp_path / "k2", "--npz", tmp_path / "k2.npz")


def test_every_shipped_recipe_is_valid_in_both_sizes(pytestconfig):
    recipes = list((pytestconfig.rootpath / "pipelines").glob("*.toml"))
    assert recipes and all(read_recipe(path, small) for path in recipes for small in (False, True))


def test_runs_whose_folders_have_one_name_all_reach_the_report(model, other_photos, options, tmp_path):
    runs = {weight: tmp_path / f"w{weight}" / "pope" for weight in (0.5, 1, 4)}
    for weight, out in runs.items():
        given = options | {"out": out, "limit": 2, "contrast": "noise", "weight": weight}
        ict.evaluate("pope", other_photos / "questions.jsonl", model=model, **given)
    ict.write_report(list(runs.values()), out=tmp_path / "r.html")
    methods = [row["method"] for row in csv.DictReader((tmp_path / "r.csv").read_text().splitlines())]
    assert methods == ["greedy", "yes-bias", "noise", "noise (w1/pope)", "noise (w4/pope)"]


def test_a_question_that_says_how_to_answer_gets_no_second_instruction(model, options, tmp_path):
    texts = ["Is there a dog in the image?", "Is there a dog?\nAnswer the question using a single word or phrase."]
    rows = [{"id": key, "image": "photo0.png", "text": text, "label": "no"} for key, text in enumerate(texts)]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    items = ict.evaluate("pope", tmp_path / "q.json", model=model, **options).results.items
    assert [item.prompt for item in items] == [texts[0] + " Please answer yes or no.", texts[1]]


def test_a_list_of_turns_is_a_conversation_under_the_system_prompt(model, options, tmp_path):
    (tmp_path / "q.jsonl").write_text(json.dumps({"id": 1, "image": "photo0.png", "text": ["Describe it", "A dog?"]}))
    ict.evaluate("open", tmp_path / "q.jsonl", model=model, system="You are helpful", **options)
    answer, stock = json.loads((options["out"] / "q.answers.jsonl").read_text()), stock_of(model)

    def said(role, text):
        return {"role": role, "content": [{"type": "text", "text": text}]}

    chat = [said("system", "You are helpful"), said("user", "Describe it")]
    chat[1]["content"].insert(0, {"type": "image", "path": options["images"] / "photo0.png"})
    (first,) = stock.generate(stock.chat_inputs(chat), 3)
    (second,) = stock.generate(stock.chat_inputs([*chat, said("assistant", first), said("user", "A dog?")]), 3)
    assert (answer["prompt"], answer["follow_ups"]) == ("Describe it", ["A dog?"])
    assert (answer["earlier"], answer["text"]) == ([first], second)


def test_strength_scales_the_steering_and_names_its_row(fitted, other_photos, options):
    half = ict.Steering.load(fitted).ict(alpha=1, beta=1.5)
    given = options | {"steering": fitted, "strength": 0.5, "methods": {"by hand": {"steering": half}}, "limit": 2}
    results = ict.evaluate("pope", other_photos / "questions.jsonl", **given).results
    assert results.main == "ICT, strength 0.5"
    assert results.responses[results.main] == results.responses["by hand"] != results.responses["greedy"]


def test_vcds_recipe_asks_each_model_as_its_script_does(pytestconfig):
    steps = read_recipe(pytestconfig.rootpath / "pipelines/vcd-tables-1-2.toml")
    asked = {step["model"]: (step.get("system", "")[:14], step["suffix"]) for do, step in steps if do == "eval pope"}
    assert asked["llava-hf/llava-1.5-7b-hf"] == ("A chat between", " Please answer this question with one word.")
    assert asked["Qwen/Qwen-VL"] == ("", "")
