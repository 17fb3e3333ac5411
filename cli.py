"""The command line. Its verbs are in `console/verbs`: each parses its options, calls one library function and prints.

Imports are inside the verbs, so that `--help`, `sql` and `stats` never wait for torch or dask.
"""

import importlib
import math
import signal
from collections import UserDict
from typing import Any

import click

from .console.terminal import guarded_output, printable
from .console.verbs.options import PATH, example
from .errors import LakectlError, is_out_of_memory
from .runtime.memory import address_space_limit
from .runtime.signals import stop_signals

_SAFE = "What was committed is safe."
# Each verb's module in `console/verbs`, in the order of a study.
_MODULES = {
    "ingest": "ingesting",
    "info": "reading",
    "stats": "querying",
    "sql": "querying",
    "show": "reading",
    "probe": "probing",
    "monitor": "judging",
    "judge": "judging",
    "compare": "judging",
    "report": "reading",
    "gate": "probing",
    "steer": "probing",
    "trace": "probing",
    "capture": "upkeep",
    "relabel": "labelling",
    "annotate": "labelling",
    "export": "reading",
    "verify": "upkeep",
    "merge": "upkeep",
    "delete": "upkeep",
}


class _LazyVerbs(UserDict):
    """A verb's module is imported when the verb is asked for, since building every verb's options takes a while."""

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(entry := self.data[name], str):
            return getattr(importlib.import_module(f".console.verbs.{entry}", __package__), name)
        return entry


class _Verbs(click.Group):
    """The one place where an error becomes a message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of a study

    def invoke(self, ctx: click.Context) -> Any:
        with stop_signals(interrupt=True) as received, guarded_output():
            try:
                return super().invoke(ctx)
            except (Exception, KeyboardInterrupt) as error:
                # DuckDB and other libraries answer a signal with an error of their own.
                if received or isinstance(error, KeyboardInterrupt):
                    click.echo(
                        "\nStopped. What was committed is safe, and the same command continues from there.", err=True
                    )
                    ctx.exit(128 + (received[0] if received else signal.SIGINT))
                if message := _explain(error):
                    raise click.ClickException(printable(message)) from error
                raise


def _explain(error: Exception) -> str | None:
    """The message for an error that a user can mend. Any other is a bug, and keeps its traceback."""
    if isinstance(error, LakectlError):
        return f"{error}\n{_limit_note()}".strip() if is_out_of_memory(error.__cause__ or error) else str(error)
    if isinstance(error, ModuleNotFoundError):
        return (
            f"This needs the module {error.name}, which is not installed. An install for reading lacks it: "
            "install lakectl again without --no-deps."
        )
    if isinstance(error, BrokenPipeError | click.ClickException | click.exceptions.Exit | click.Abort):
        return None  # click deals with these
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    # At that limit, a library that cannot be mapped or a thread that cannot start fails with any kind of error.
    plausible = isinstance(error, ImportError | OSError | RuntimeError | SystemError) or is_out_of_memory(error)
    if plausible and (note := _limit_note()) and not getattr(error, "filename", None):
        return f"{cause}\n{note} {_SAFE}"
    if is_out_of_memory(error):
        return f"{cause}\nMemory ran out. Give the job more, or select fewer rows, layers or positions. {_SAFE}"
    if isinstance(error, OSError):
        return f"{error}\nCheck the path, its permissions and the free space. {_SAFE}"
    return None


def _limit_note() -> str:
    if (limit := address_space_limit()) == math.inf:
        return ""
    return (
        f"The likely cause is `ulimit -v`, which allows {limit / 1e9:.1f} GB of address space. "
        "Libraries reserve far more than they use, so raise it or set it to `unlimited`."
    )


@click.group(
    cls=_Verbs,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=example("lakectl demo"),
)
@click.version_option(package_name="lakectl")
def main() -> None:
    """An activation data lake for probing language models."""


@main.command(epilog=example("lakectl demo"))
@click.option(
    "--lake",
    type=PATH,
    envvar="ACTIVATION_LAKE",
    default="demo.lake",
    show_default=True,
    help="The lake's folder.",
)
@click.option("--model", help="[default: SmolLM2-360M-Instruct]")
def demo(lake: str, model: str | None) -> None:
    """Tour the tool on a small model, in a few minutes.

    The other verbs' examples use the lake that it leaves.
    """
    from .console.demo import run_demo

    def run(words: list[str]) -> Any:
        verb = main.commands[words[0]]
        with verb.make_context(words[0], words[1:], click.get_current_context()) as context:
            return verb.invoke(context)

    run_demo(lake, model, run)


main.commands = _LazyVerbs(main.commands | _MODULES)  # type: ignore[operator]
