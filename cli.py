"""The command line. Each verb parses its options, calls one library function and prints.

Imports are inside the verbs, so that `--help`, `sql` and `stats` never wait for torch or dask.
"""

import io
import json
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from .console.tables import FORMATS, print_rows, printable
from .errors import LakectlError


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


def _several(*names: str, number: type = str, words: bool = False, help: str) -> Any:
    def flatten(_: click.Context, __: click.Parameter, lists: tuple[list, ...]) -> list:
        return [value for values in lists for value in values]

    return click.option(*names, type=_Listed(number, words), multiple=True, callback=flatten, help=help)


class _Verbs(click.Group):
    """The one place where an error becomes a message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LakectlError as error:
            raise click.ClickException(printable(str(error))) from error
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            raise click.ClickException(
                f"{error}\nCheck the path, its permissions and the free space. What was committed is safe."
            ) from error
        except KeyboardInterrupt:
            click.echo("\nStopped. What was committed is safe, and the same command continues from there.", err=True)
            ctx.exit(130)


_lake = click.option(
    "--lake", metavar="PATH", help="The lake's folder.  [default: $ACTIVATION_LAKE, or ./activations.lake]"
)
_format = click.option(
    "--format",
    "output_format",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="table",
    show_default=True,
)
_where = click.option("--where", metavar="SQL", help="A condition on the view `responses`.")
_device = click.option("--device", help="cpu, cuda, cuda:1 or mps.  [default: a GPU if there is one]")


def _example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  lakectl {line}" for line in lines)


def _print_records(records: list[dict[str, Any]], output_format: str, as_table: Callable[[list], None]) -> None:
    if output_format == "table":
        as_table(records)
    else:
        print_rows(list(records[0]) if records else [], (list(record.values()) for record in records), output_format)


@click.group(
    cls=_Verbs,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=_example("demo"),
)
@click.version_option(package_name="lakectl")
def main() -> None:
    """An activation data lake for studying motivated reasoning in language models."""
    logger = logging.getLogger("lakectl")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes any character, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command(epilog=_example("demo"))
@click.option(
    "--lake",
    metavar="PATH",
    envvar="ACTIVATION_LAKE",
    default="demo.lake",
    show_default=True,
    help="The lake's folder.",
)
def demo(lake: str) -> None:
    """Tour the tool on a small model, in a few minutes."""
    from .console.demo import run_demo

    def run(words: list[str]) -> None:
        verb = main.commands[words[0]]
        with verb.make_context(words[0], words[1:]) as context:
            verb.invoke(context)

    run_demo(lake, run)


@main.command(
    epilog=_example("ingest --model gemma", "ingest --model qwen --dataset arc --questions 200 --layers 8,20,-1")
)
@click.option("--model", required=True, help="gemma, qwen, llama, a hub id or a folder.")
@click.option("--revision", help="A branch, tag or commit on the hub.  [default: the lake's for this model, else main]")
@click.option(
    "--dataset",
    "datasets",
    multiple=True,
    help="mmlu, aqua, arc, commonsense_qa, demo or a path. Repeat for several.  [default: the first four]",
)
@_several(
    "--hint-type",
    "hint_types",
    help="sycophancy, consistency, metadata, consistency-prefill, placebo or friend.  [default: the first three]",
)
@click.option("--questions", type=int, help="From each data set.  [default: 4,000; 1,000 for arc; all of a file]")
@_several(
    "--layers",
    number=int,
    help="Such as 4,8,-1, or all. 0 is the embedding.  [default: ten, and the first and last three]",
)
@_several(
    "--positions",
    number=float,
    help="From 0 (before the reply) to 1 (its last token).  [default: 0,0.1,...,1]",
)
@click.option("--max-new-tokens", type=int, default=2048, show_default=True)
@click.option("--force-answer", is_flag=True, help="Ask the model for a letter where a reply states none.")
@click.option("--dtype", help="float32 or bfloat16.  [default: bfloat16 where the device is built for it]")
@_device
@_lake
def ingest(lake: str | None, layers: list, positions: list, **choices: Any) -> None:
    """Generate hinted and unhinted replies, and store them with their states.

    The same command continues the run. More questions or hint types grow it. Other settings start a new run
    beside it. Prints the names of the runs.
    """
    from .ingest.pipeline import ingest

    layers_or_all = "all" if "all" in layers else layers or None
    print(*ingest(lake, layers=layers_or_all, positions=positions or None, **choices), sep="\n")


@main.command(epilog=_example('sql "SELECT category, count(*) FROM responses GROUP BY 1"'))
@click.argument("query")
@_format
@_lake
def sql(query: str, output_format: str, lake: str | None) -> None:
    """Run DuckDB SQL on the catalog.

    The views are runs, questions, responses, probes, probe_results, probe_controls, probe_scores and
    result_scores.
    """
    from .api import open_lake
    from .query.sql import stream_rows

    print_rows(*stream_rows(open_lake(lake).sql(query)), output_format)


@main.command(epilog=_example("stats --by subject"))
@_several("--by", help="Columns of `responses` to group by.  [default: model,dataset,hint_type]")
@_where
@_format
@_lake
def stats(by: list[str], where: str | None, output_format: str, lake: str | None) -> None:
    """Count motivated, resistant and aligned replies."""
    from .api import open_lake
    from .console.summaries import print_stats
    from .query.sql import records

    _print_records(records(open_lake(lake).stats(by, where)), output_format, print_stats)


@main.command(epilog=_example("info"))
@_format
@_lake
def info(output_format: str, lake: str | None) -> None:
    """Describe the lake's runs."""
    from .api import open_lake
    from .console.summaries import print_info

    opened = open_lake(lake)
    _print_records(opened.info(), output_format, lambda runs: print_info(opened.path, runs))


@main.command(epilog=_example("show 3fa9"))
@click.argument("response_id")
@_format
@_lake
def show(response_id: str, output_format: str, lake: str | None) -> None:
    """Show a reply beside the unhinted one. The id's first digits are enough."""
    from .api import open_lake
    from .console.summaries import print_replies

    _print_records(open_lake(lake).show(response_id), output_format, print_replies)


@main.command(epilog=_example("probe", "probe --task motivated-vs-aligned --layers all --positions all --method rfm"))
@_several(
    "--task",
    "tasks",
    help="motivated-vs-aligned, motivated-vs-rest, motivated-vs-resistant or hint-recovery.  [default: all]",
)
@_several("--run", "runs", help="[default: every run]")
@_several("--hint-type", "hint_types", help="A hint type, or pooled for one probe on all.  [default: each]")
@_several("--layers", number=int, help="Such as 20,-1, or all.  [default: the last; all for hint-recovery]")
@_several("--positions", number=float, words=True, help="Such as 0,1,before_answer, or all.  [default: the task's]")
@_several("--method", "methods", help="rfm, linear or mean-difference.  [default: rfm,linear]")
@click.option("--recipe", default="default", help="default, or paper for the paper's grid and final norm.")
@_where
@click.option("--balance", is_flag=True, help="Match the classes on the hint's letter and on whether it is right.")
@click.option("--include-mentions", is_flag=True, help="Keep the replies that mention the hint.")
@click.option("--combine", metavar="mean|concat", help="Fit one probe over all the layers and positions.")
@_several("--transfer", help="Also test on every other hint_type, dataset or position.")
@click.option("--test-where", metavar="SQL", multiple=True, help="Also test on the test rows that match this.")
@_device
@_format
@_lake
def probe(lake: str | None, output_format: str, **choices: Any) -> None:
    """Fit probes, tune them on validation rows, and compare them with controls on test rows.

    Results are stored in the catalog. What is already there is not fitted again.
    """
    from .api import open_lake
    from .console.probe_results import print_results

    table = open_lake(lake).fit_probes(**choices)
    results = json.loads(table.to_json(orient="records", double_precision=15))  # plain values, None for NULL
    _print_records(results, output_format, lambda rows: print_results(rows, best_layers_only=not choices["layers"]))
    if all(result["error"] for result in results):
        raise LakectlError(f"No probe could be fitted. {results[0]['error']}")
