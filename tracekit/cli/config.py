"""--config: a TOML file with a table of options for each command. The command line wins over it."""

import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import typer

from tracekit.common.errors import InputError

_MAX_BYTES = 1 << 20
_NOT_IN_A_FILE = ("config", "help")
_SEPARATORS = {"header": ": "}  # between a name and its value on the command line; for other options it is "="


def with_config(command: Callable[..., None]) -> Callable[..., None]:
    """The command with one more option, which gives the others their defaults."""

    def configured(config: Path | None = None, **options: Any) -> None:
        command(**options)

    declared = typer.Option(
        metavar="FILE", help="Take options from this TOML file.", callback=_set_defaults, is_eager=True
    )
    option = inspect.Parameter(
        "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[Path | None, declared]
    )
    parameters = [*inspect.signature(command).parameters.values(), option]
    configured.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    configured.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    configured.__doc__ = command.__doc__
    return configured


def _set_defaults(context: typer.Context, path: Path | None) -> None:
    """Every table is checked, so that a typo shows at a job's first command and not at its last."""
    if path is None or context.resilient_parsing:
        return
    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    for name, table in _read(path).items():
        if not isinstance(table, dict):
            raise InputError(f"{path}: {name} stands outside a table. Put it under [{context.info_name}].")
        if name not in commands:
            raise InputError(f"{path}: [{name}] is not a command.{_suggestion(name, commands)}")
        defaults = _defaults(f"{path}: [{name}]", table, commands[name].params)
        if name == context.info_name:
            context.default_map = defaults


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"--config: {path} is over {_MAX_BYTES >> 20} MB, so it is no file of options.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"--config: {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"--config: {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f'--config: {path} is not TOML: {error}. Text needs quotes, as in speed = "2x".') from None


def _defaults(place: str, table: dict[str, Any], parameters: Iterable[Any]) -> dict[str, Any]:
    """The table's values by parameter, each as the command line would give it."""
    options = {
        flag.removeprefix("--"): parameter
        for parameter in parameters
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--") and parameter.name not in _NOT_IN_A_FILE
    }
    defaults = {}
    for key, value in table.items():
        name = key.lower().replace("_", "-")
        if name not in options:
            raise InputError(f"{place} has no option {key}.{_suggestion(name, options)}")
        option = options[name]
        if option.name in defaults:
            raise InputError(f"{place} sets {option.opts[0]} twice.")
        if option.is_flag != isinstance(value, bool):
            raise InputError(f"{place} {key} {'must be' if option.is_flag else 'cannot be'} true or false.")
        if option.is_flag:
            defaults[option.name] = value != (f"--{name}" in option.secondary_opts)  # as no-prime = true is
        elif option.multiple:
            defaults[option.name] = _repeated(name, value)
        else:
            defaults[option.name] = _single(place, name, value)
    return defaults


def _repeated(name: str, value: object) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}{_SEPARATORS.get(name, '=')}{inner}" for key, inner in value.items()]
    return list(map(str, value if isinstance(value, list) else [value]))


def _single(place: str, name: str, value: object) -> str:
    import json

    if name == "extra-body" and isinstance(value, dict):
        return json.dumps(value, default=str)
    if name == "levels" and isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, dict | list):
        raise InputError(f"{place} {name} takes one value.")
    return str(value)


def _suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, list(known), n=1))
