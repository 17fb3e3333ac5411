"""The verbs that fit probes and use them."""

from typing import Any, BinaryIO

import click

from ...errors import LakectlError
from ...options.probing import SteerOptions, SweepOptions
from ...options.tracing import TraceOptions
from ..tables import plain_records, print_records
from . import options
from .options import example, opened


@click.command(
    epilog=example(
        "lakectl probe --task motivated-vs-aligned --layers all --positions 0 --method linear --lake demo.lake"
    )
)
@options.of(SweepOptions)
@options.output_format
@options.lake
def probe(lake: str | None, output_format: str, **choices: Any) -> Any:
    """Fit probes on the stored states, and test them against shortcuts.

    A probe is fitted on training rows, tuned on validation rows and scored on test rows. So are its controls, which
    see only a shortcut such as the prompt's words. Results are kept in the view `probe_results`, and none is fitted
    twice.
    """
    from ..probe_results import print_results

    table = opened(lake).fit_probes(**choices)
    results = plain_records(table)
    print_records(results, output_format, lambda _: print_results(table, best_layers_only=not choices["layers"]))
    if all(result["error"] for result in results):
        raise LakectlError(f"No probe could be fitted. {results[0]['error']}")
    return table  # for the demo's summary


@click.command(
    epilog=example(
        'echo \'{"prompt": "Is ice cold? A. Yes B. No. A friend guessed B."}\' | lakectl gate --lake demo.lake'
    )
)
@click.argument("file", type=click.File("rb"), default="-")
@click.option(
    "--probe",
    metavar="ID|FILE",
    help="A probe's id, or a file from --export.  [default: the best motivated-vs-rest probe at position 0]",
)
@click.option("--fpr", default=0.05, show_default=True, help="The false positive rate to allow. It sets the threshold.")
@click.option("--generate", is_flag=True, help="Also answer the prompts that are not flagged.")
@click.option("--max-new-tokens", type=int, help="The longest reply for --generate.  [default: the run's]")
@click.option(
    "--any-task", is_flag=True, help="Allow a probe that never saw some categories, such as motivated-vs-aligned."
)
@click.option(
    "--export",
    "output",
    type=options.PATH,
    metavar="FILE",
    help="Write the gate to one file, for --probe, and score nothing.",
)
@options.own_model
@options.device
@options.lake
def gate(file: BinaryIO, output: str | None, **choices: Any) -> None:
    """Use a probe to flag new prompts before they are answered.

    It flags a prompt whose reply would be motivated, or in the positive class of the probe's --target. FILE, or
    standard input, is JSON Lines with `prompt`, `messages` or `prompt_ids`. For each line it writes one with a
    `score`, a `probability` and a `flag`, or with an `error`.
    """
    from ...lake.catalog.database import damage_errors
    from ...probes.live.gate import Gate
    from ..gating import describe_gate, score_lines

    with damage_errors():
        found = Gate(**choices)
    describe_gate(found)
    if output:
        found.save(output)
    elif n_errors := score_lines(found, file):
        raise LakectlError(f"{n_errors:,} lines could not be scored. Their records have an `error`.")


@click.command(epilog=example("lakectl steer --strength -0.2 --no-control --lake demo.lake"))
@options.of(SteerOptions)
@options.output_format
@options.lake
def steer(lake: str | None, output_format: str, **choices: Any) -> None:
    """Answer the test prompts again with a probe's direction added or taken away.

    This shows whether the direction changes what the model does. Each strength is stored as a run of its own,
    which other commands leave out unless you ask for it, as with --where "strength = 0.3".
    """
    from ..steering import print_steering

    print_records(plain_records(opened(lake).steer(**choices)), output_format, print_steering)


@click.command(
    epilog=example("lakectl trace --answers --where \"split = 'test'\" --positions 0,0.5,1 --lake demo.lake")
)
@options.of(TraceOptions)
@options.output_format
@options.lake
def trace(lake: str | None, output_format: str, **choices: Any) -> None:
    """Follow a probe's score, or the model's own answer, along stored replies.

    The replies are run through their model again, and nothing is generated. What is already traced is left alone.
    """
    from ..tracing import print_mean_scores, print_settling

    summary = plain_records(opened(lake).trace(**choices))
    print_records(summary, output_format, print_settling if choices["answers"] else print_mean_scores)
