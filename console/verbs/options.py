"""Command-line options: those made from a verb's `Options`, and those that only the command line has."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any, get_args

import click

from ...lake.points import PointLabel
from ...options.base import Option, Options, described, list_item
from ..tables import FORMATS

if TYPE_CHECKING:
    from ...api import Lake


class _Listed(click.ParamType):
    """Values with commas between them. The option may also be repeated."""

    name = "list"

    def __init__(self, number: type = str, words: bool = False) -> None:
        self.number, self.words = number, words

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list:
        parts = [part.strip().lower() for part in value.split(",") if part.strip()]
        with suppress(ValueError):
            if parts:
                words = [part == "all" or (self.words and part.isidentifier()) for part in parts]
                return [part if word else self.number(part) for part, word in zip(parts, words, strict=True)]
        example = {int: "4,8,-1 or all", float: "0,0.5,1"}.get(self.number, "one,another")
        raise click.BadParameter(f"{value!r} is not a list such as {example}.", ctx, param)


def several(*names: str, number: type = str, words: bool = False, suggest: Sequence[str] = (), help: str) -> Any:
    def flatten(_: click.Context, __: click.Parameter, lists: tuple[list, ...]) -> list:
        return [value for values in lists for value in values]

    return click.option(
        *names,
        type=_Listed(number, words),
        multiple=True,
        callback=flatten,
        shell_complete=suggesting(*suggest),
        help=help,
    )


def of(options: type[Options]) -> Callable[[Callable], Callable]:
    """Gives a verb a parameter for each of the fields."""
    defaults = {field.name: field.default for field in fields(options)}

    def decorate(verb: Callable) -> Callable:
        for name, kind, option in reversed(described(options)):
            verb = _parameter(name, options.flag(name), kind, defaults[name], option)(verb)
        return verb

    return decorate


def _parameter(name: str, flag: str, kind: Any, default: Any, option: Option) -> Callable:
    item, words = list_item(kind), option.choices or option.suggest
    kinds = get_args(item or kind) or (item or kind,)
    number = next((one for one in (int, float) if one in kinds), str)
    value_type: Any = PATH if os.PathLike in kinds else number
    common: dict[str, Any] = {"help": option.help, "metavar": option.metavar}
    if not flag.startswith("--"):
        return click.argument(name, type=value_type)
    if option.parse:
        return click.option(flag, name, multiple=not option.commas, callback=_parsed_by(option.parse), **common)
    if bool in kinds:
        # A switch that may be on by default needs a way to turn it off.
        switch = flag if default is False else f"{flag}/--no-{flag[2:]}"
        return click.option(switch, name, is_flag=True, default=default, show_default=bool(default), **common)
    if item and option.commas:
        return several(flag, name, number=number, words=item == PointLabel, suggest=words, help=option.help)
    if item:
        return click.option(flag, name, type=value_type, multiple=True, **common)
    if option.choices:
        value_type = click.Choice(option.choices, case_sensitive=False)
    elif words:
        common["shell_complete"] = suggesting(*words)
    if default is MISSING:
        return click.option(flag, name, type=value_type, required=True, **common)
    return click.option(flag, name, type=value_type, default=default, show_default=bool(default), **common)


def _parsed_by(parse: Callable[[Any], Any]) -> Callable:
    def callback(_: click.Context, __: click.Parameter, typed: Any) -> Any:
        try:
            return None if typed is None else parse(typed)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error

    return callback


def example(*lines: str) -> str:
    """Each runs as it stands after `lakectl demo`, which the tests check."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def suggesting(*words: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Shell completion for an option that also takes other values, or a list."""

    def complete(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
        before, comma, last = typed.rpartition(",")
        return [before + comma + word for word in words if word.startswith(last)]

    return complete


def opened(location: str | None) -> Lake:
    from ...api import open_lake

    return open_lake(location)


PATH = click.Path(readable=False)  # for completion: the library checks it, and says more
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
lake = click.option(
    "--lake", type=PATH, help="A folder or an s3:// URL.  [default: $ACTIVATION_LAKE, or ./activations.lake]"
)
output_format = click.option(
    "--format", "output_format", type=click.Choice(FORMATS, case_sensitive=False), default="table", show_default=True
)
where = click.option(
    "--where", metavar="SQL", help="Keep only the replies that meet this condition, such as \"split = 'test'\"."
)
device = click.option(
    "--device", help="cpu, cuda, cuda:1 or mps; auto spreads a model over all GPUs.  [default: a GPU if there is one]"
)
api_key_env = click.option(
    "--api-key-env",
    metavar="NAME",
    help="The environment variable that holds the key for --base-url.  [default: that server gets no key]",
)
own_model = click.option("--model", type=PATH, help="The model's folder, if the run was made from one.")
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on a dask cluster. `local` starts one with a worker for each GPU."
)
