"""Gives a command every option of a replay."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from tracekit.replayer.options import MAIN_PANEL, ReplayOptions, flag

_MAIN = [option.name for option in fields(ReplayOptions) if option.metadata["panel"] == MAIN_PANEL]


def with_replay_options(*left_out: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The options reach the command in its `**options`, named as `tracekit.replay` takes them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        taken = {*left_out, *signature.parameters}
        added = [_parameter(option) for option in fields(ReplayOptions) if option.name not in taken]
        # Help lists its sections in the order of their first options.
        main = [one for one in added if one.name in _MAIN]
        arguments = [one for one in own if one.default is one.empty]
        keywords = [one.replace(kind=one.KEYWORD_ONLY) for one in own if one not in arguments]
        ordered = [*arguments, *main, *keywords, *(one for one in added if one not in main)]
        command.__signature__ = signature.replace(parameters=ordered)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return command

    return decorate


def _parameter(option: Field[Any]) -> inspect.Parameter:
    kinds = (option.type, *get_args(option.type))
    is_repeatable = option.default == ()
    plain: Any = next((kind for kind in kinds if kind in (bool, int) or get_origin(kind) is Literal), str)
    kind = str if str in kinds else plain
    name = flag(option.name) if option.default is not True else f"{flag(option.name)}/{flag(f'no_{option.name}')}"
    about = option.metadata
    declared = typer.Option(
        name,
        metavar=about["metavar"],
        help=about["help"],
        rich_help_panel=about["panel"],
        show_default=bool(option.default),
    )
    annotation = Annotated[list[str], declared] if is_repeatable else Annotated[kind | None, declared]
    default = [] if is_repeatable else option.default
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
