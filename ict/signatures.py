"""A function's parameters, taken from the settings model that defines them. The command line reads them too."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from pydantic.fields import FieldInfo

from ict.errors import IctError
from ict.settings import Settings


def fields_of(*models: type[Settings]) -> dict[str, FieldInfo]:
    """The options of these models, with the required ones first."""
    fields: dict[str, FieldInfo] = {}
    for model in models:
        fields = model.model_fields | fields
    return dict(sorted(fields.items(), key=lambda item: not item[1].is_required()))


def with_options[R](
    *models: type[Settings], positional: Sequence[str] = ()
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Give a function the models' fields as parameters, in its signature and in its docstring.

    The function has a keyword parameter `options`, which receives those that the caller gave, to be validated.
    `positional` fields may also be given by position, after the function's own parameters.
    """

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        own = inspect.signature(function)
        parameters = [parameter for parameter in own.parameters.values() if parameter.name != "options"]
        names = {parameter.name for parameter in parameters}
        fields = {name: field for name, field in fields_of(*models).items() if name not in names}
        for name in (*positional, *(name for name in fields if name not in positional)):
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if name in positional else inspect.Parameter.KEYWORD_ONLY
            field, in_all = fields[name], all(name in model.model_fields for model in models)
            default = (inspect.Parameter.empty if in_all else None) if field.is_required() else field.default
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=field.annotation))
        signature = own.replace(parameters=parameters)
        by_position = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> R:
            given = dict(zip(by_position, arguments, strict=False))
            if len(arguments) > len(by_position) or given.keys() & keywords.keys():
                raise IctError(f"{function.__name__} takes only {', '.join(by_position) or 'keywords'} by position.")
            given |= keywords  # an unknown option is left to the settings model, which suggests the nearest
            mine = {name: given.pop(name) for name in names if name in given}
            return function(**mine, options={name: value for name, value in given.items() if value is not None})

        described = "\n".join(f"    {name}: {field.description}" for name, field in fields.items())
        summary, marker, example = inspect.cleandoc(function.__doc__ or "").partition("\n\nExample:")
        call.__doc__ = f"{summary}\n{'' if 'Args:' in summary else '\nArgs:\n'}{described}{marker}{example}"
        call.__signature__ = signature  # type: ignore[attr-defined]
        del call.__wrapped__
        return call

    return decorate
