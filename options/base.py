"""A verb's options are the fields of a dataclass. Its command line and its Python signature are made from those."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Concatenate, get_args, get_origin

from ..errors import LakectlError
from ..lake.points import PointLabel
from ..runtime.arguments import conformed


@dataclass(frozen=True)
class Option:
    """What a field's type and default do not say of it. Every field is annotated with one."""

    help: str
    flag: str | None = None  # by default, the field's name with dashes; a name without dashes is an argument
    metavar: str | None = None
    choices: Sequence[str] = ()  # the only values that it takes
    suggest: Sequence[str] = ()  # for shell completion, where other values are taken too
    commas: bool = True  # whether a list may be typed with commas between its values
    parse: Callable[[Any], Any] | None = None  # from what was typed; it raises ValueError


@dataclass(frozen=True)
class Options:
    def __post_init__(self) -> None:
        for name, kind, option in described(type(self)):
            value = getattr(self, name)
            if item := list_item(kind):
                value = _listed([conformed(name, one, item) for one in _listed(value)])
            object.__setattr__(self, name, conformed(name, value, kind))
            if option.choices and (
                unknown := [one for one in _listed(getattr(self, name)) if one not in option.choices]
            ):
                raise LakectlError(
                    f"{self.flag(name)} cannot be {unknown[0]!r}. Choose among: {', '.join(option.choices)}."
                )

    @classmethod
    def flag(cls, name: str) -> str:
        [option] = [option for own, _, option in described(cls) if own == name]
        return option.flag or "--" + name.replace("_", "-")

    def given(self, *names: str) -> list[str]:
        """The flags of those of these options that differ from their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        return [self.flag(name) for name in names if getattr(self, name) not in (defaults[name], None, [], {})]


def described(options: type) -> list[tuple[str, Any, Option]]:
    """Each field's name, type and description."""
    return [(field.name, *get_args(field.type)) for field in fields(options)]  # type: ignore[misc]


def list_item(kind: Any) -> Any:
    """For a field that holds a list, the type of its items. Else None."""
    return next((get_args(one)[0] for one in (kind, *get_args(kind)) if get_origin(one) is Sequence), None)


def _listed(value: Any) -> list:
    """One value stands for a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range | set):
        return [] if value is None else [value]
    # A table in the list cannot be compared with another, so only plain values lose their repeats.
    return list(dict.fromkeys(value)) if all(isinstance(one, str | int | float) for one in value) else list(value)


def taking[**Given, Asked: Options, First, Result](
    options: Callable[Given, Asked],
) -> Callable[[Callable[[First, Asked], Result]], Callable[Concatenate[First, Given], Result]]:
    """Turns `function(first, options)` into one that takes each option as a parameter, in `help()` and editors too."""

    def decorate(function: Callable[[First, Asked], Result]) -> Any:
        own, table = inspect.signature(function), described(options)  # type: ignore[arg-type]
        first, kinds = next(iter(own.parameters.values())), {name: kind for name, kind, _ in table}
        added = [one.replace(annotation=kinds[one.name]) for one in inspect.signature(options).parameters.values()]
        signature = own.replace(parameters=[first, *added])

        @functools.wraps(function)
        def call(*positional: Any, **named: Any) -> Result:
            values = signature.bind(*positional, **named).arguments
            return function(values.pop(first.name, first.default), options(**values))  # type: ignore[call-arg]

        call.__signature__ = signature  # type: ignore[attr-defined]
        lines = (f"    {name}: {option.help}" for name, _, option in table)
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
        return call

    return decorate


# The types and options that several verbs share.
File = str | os.PathLike
FileOrTable = str | os.PathLike | Any  # see `Table`
Layers = Sequence[int | str]  # numbers, or "all"
Points = Sequence[PointLabel]
Names = Sequence[str]
Where = Annotated[
    str | None, Option("Keep only the replies that meet this condition, such as \"split = 'test'\".", metavar="SQL")
]
Device = Annotated[
    str | None,
    Option("cpu, cuda, cuda:1 or mps; auto spreads a model over all GPUs.  [default: a GPU if there is one]"),
]
OwnModel = Annotated[File | None, Option("The model's folder, if the run was made from one.")]
Runs = Annotated[Names, Option("The runs to work on.  [default: every run that is not steered]", "--run")]
Scheduler = Annotated[
    str | None, Option("Run on a dask cluster. `local` starts one with a worker for each GPU.", metavar="ADDRESS")
]
ApiKeyEnv = Annotated[
    str | None,
    Option(
        "The environment variable that holds the key for --base-url.  [default: that server gets no key]",
        metavar="NAME",
    ),
]
