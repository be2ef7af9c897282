"""TOML recipes: commands in order, all checked before the first one runs."""

import re
import tomllib
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ict import api, settings
from ict.benchmarks import BENCHMARKS, COMPARABLE
from ict.benchmarks.settings import CalibrateSettings
from ict.errors import IctError
from ict.evaluation.caption_files import CaptionSettings
from ict.runs import workers
from ict.runs.files import read_text

ACTIONS: dict[str, tuple[type[settings.Settings], Callable[..., Any]]] = {
    "download": (settings.DownloadSettings, api.download),
    "questions": (settings.BuildQuestionsSettings, api.questions),
    "fit": (settings.FitSettings, api.fit),
    "check": (settings.CheckSettings, api.check),
    "calibrate": (CalibrateSettings, api.calibrate),
    "transfer": (settings.TransferSettings, api.transfer),
    "export": (settings.ExportSettings, api.export),
    "caption": (CaptionSettings, api.caption),
    "report": (settings.ReportSettings, api.write_report),
    **{f"eval {name}": (one.settings, partial(api.evaluate, name)) for name, one in BENCHMARKS.items()},
    **{f"compare {name}": (one, partial(api.compare, name)) for name, one in COMPARABLE.items()},
}
SINGLE_PROCESS = ("download", "questions", "export", "report", *(f"compare {name}" for name in COMPARABLE))


class Recipe(settings.Settings):
    about: str = ""
    vars: dict[str, Any] = {}
    small: dict[str, Any] = {}  # replaces variables, for a variant that runs on a CPU
    step: list[dict[str, Any]]


def _filled(value: Any, variables: Mapping[str, Any]) -> Any:
    """ "$name" alone takes the variable's value, whatever its type. "${name}" inside a text takes its text."""

    def look_up(name: str) -> Any:
        if name not in variables:
            raise IctError(f"The recipe has no variable {name!r}. It has: {', '.join(variables)}.")
        return _filled(variables[name], {key: item for key, item in variables.items() if key != name})

    if isinstance(value, list):
        return [_filled(item, variables) for item in value]
    if isinstance(value, dict):
        return {key: _filled(item, variables) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\$\w+", value):
        return look_up(value[1:])
    return re.sub(r"\$\{(\w+)\}", lambda match: str(look_up(match[1])), value)


def read_recipe(
    path: Path, small: bool = False, overrides: Mapping[str, Any] | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """Each step's action and options. A step with `each` is repeated for every combination of those lists' tables."""
    try:
        recipe = Recipe.parse(tomllib.loads(read_text(path)), str(path))
    except tomllib.TOMLDecodeError as error:
        raise IctError(f"{path} is not valid TOML: {error}") from error
    if small and not recipe.small:
        raise IctError(f"{path} has no [small] variant.")
    if unknown := sorted({*recipe.small, *(overrides or {})} - set(recipe.vars)):
        raise IctError(f"{path} has no variable {unknown[0]!r}. It has: {', '.join(recipe.vars)}.")
    variables, steps = recipe.vars | (recipe.small if small else {}) | dict(overrides or {}), []
    for number, step in enumerate(recipe.step, 1):
        action, lists = step.get("do"), _filled(step.get("each", []), variables)
        if not isinstance(action, str) or action not in ACTIONS:
            raise IctError(f"{path}, step {number}: `do` is {action!r}, but must be one of: {', '.join(ACTIONS)}.")
        if not isinstance(lists, list) or not all(
            isinstance(one, list) and all(isinstance(t, dict) for t in one) for one in lists
        ):
            raise IctError(f'{path}, step {number}: `each` must name lists of tables, as in each = ["$models"].')
        for tables in product(*lists):
            bound = variables | {key: value for table in tables for key, value in table.items()}
            options = _filled({key: value for key, value in step.items() if key not in ("do", "each")}, bound)
            options = {key.replace("-", "_"): value for key, value in options.items() if value != "default"}
            ACTIONS[action][0].parse(options, f"{path}, step {number} ({action})")
            steps.append((action, options))
    return steps


def run(
    recipe: str | Path, small: bool = False, show: Callable[[Any], None] | None = None, **variables: Any
) -> list[Any]:
    """Run a recipe, and return each step's result. Finished steps are reused.

    Args:
        recipe: The TOML file.
        small: Use the recipe's variant for a CPU.
        show: Called with each step's result.
        variables: Values in the place of the recipe's own variables.

    Example:
        ict.run("pipelines/contrast.toml", limit=100)
    """
    results = []
    for action, options in read_recipe(Path(recipe).expanduser(), small, variables):
        workers.say(f"{action}: {options.get('out', '')}")
        if action not in SINGLE_PROCESS or workers.leader():
            with workers.alone(action in SINGLE_PROCESS):
                results.append(ACTIONS[action][1](**options))
            if show:
                show(results[-1])
        workers.wait()
    return results
