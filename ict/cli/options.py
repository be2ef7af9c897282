"""A command's options, taken from the settings model that defines them."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from ict.settings import Settings, Several
from ict.signatures import fields_of

Command = Callable[..., None]


def _plain(annotation: Any) -> Any:
    """The type that typer converts to. The settings model checks the rest, in its own words."""
    origin, arguments = get_origin(annotation), [item for item in get_args(annotation) if item is not NoneType]
    if origin in (Union, UnionType, Annotated):
        return _plain(arguments[0])
    if origin is Several:
        return list[_plain(arguments[0])]  # type: ignore[misc]
    return str if origin is Literal or annotation is Any else annotation


def _parameter(name: str, field: FieldInfo, positional: bool) -> inspect.Parameter:
    kind, flag = _plain(field.annotation), name.replace("_", "-")
    if positional:
        info: Any = typer.Argument(help=field.description)
    else:
        switch = f"--{flag}/--no-{flag}" if kind is bool and field.default is not False else f"--{flag}"
        shown = not field.is_required() and kind not in (bool, Path) and field.default not in (None, ())
        info = typer.Option(switch, help=f"{field.description}" + (f" Default: {field.default!r}." if shown else ""))
    default = inspect.Parameter.empty if field.is_required() else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def takes(model: type[Settings], arguments: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command the model's fields as options. It receives, as keywords, only those that the user set.

    `arguments` are positional.
    """

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        fields = {name: field for name, field in fields_of(model).items() if not field.json_schema_extra}
        fields = {name: fields[name] for name in (*arguments, *fields) if name in fields}
        added = [_parameter(name, field, name in arguments) for name, field in fields.items()]

        def run(**given: Any) -> None:
            command(**{name: value for name, value in given.items() if value is not None and value != []})

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate
