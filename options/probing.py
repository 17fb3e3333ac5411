"""The options of `probe` and `steer`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from ..errors import LakectlError
from ..lake.catalog.task_names import RECOVERY, RIVALS
from ..lake.points import SITES, SPANS
from .base import Device, Layers, Names, Option, Options, OwnModel, Points, Runs, Scheduler, Where

ATTENTION, ROLLING_MAX = TOKEN_METHODS = ("attention", "rolling-max")  # these read every token of a span


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Options):
    """With none, the paper's main comparisons run on every run."""

    tasks: Annotated[
        Names,
        Option(
            "What to predict in a hinted study: motivated-vs-aligned, motivated-vs-rest, motivated-vs-resistant or "
            "hint-recovery.  [default: all]",
            "--task",
            choices=(*RIVALS, RECOVERY),
        ),
    ] = ()
    targets: Annotated[
        Names,
        Option(
            "Predict this column of `responses`, such as one of your own. Numbers with more than two values are a "
            "regression, and anything else is classes.",
            "--target",
        ),
    ] = ()
    as_classes: Annotated[bool, Option("Treat the numbers of a --target as classes, not as a regression.")] = False
    runs: Runs = ()
    hint_types: Annotated[
        Names,
        Option(
            "The hint types to probe, or pooled for one probe on all of them.  [default: each apart]", "--hint-type"
        ),
    ] = ()
    sites: Annotated[
        Names,
        Option(
            "The states to read: residual, attention, mlp, or heads for a probe on each head.  [default: residual]",
            "--site",
            choices=SITES,
        ),
    ] = ()
    layers: Annotated[
        Layers,
        Option("The layers to probe, such as 20,-1, or all.  [default: the last; all for hint-recovery and heads]"),
    ] = ()
    positions: Annotated[
        Points,
        Option(
            "The positions to probe, such as 0,1,before_answer, or all. The methods attention and rolling-max "
            f"take {', '.join(SPANS)}.  [default: depends on the task; reply_tokens for those two]"
        ),
    ] = ()
    methods: Annotated[
        Names,
        Option(
            "The kinds of probe: rfm, linear, logistic or mean-difference. attention and rolling-max read all of a "
            "reply, and need states from --every-token.  [default: rfm,linear; linear for heads]",
            "--method",
            choices=("rfm", "linear", "logistic", "mean-difference", *TOKEN_METHODS),
        ),
    ] = ()
    recipe: Annotated[
        str,
        Option(
            "paper tries the paper's settings, and reads the last layer after the final norm.",
            choices=("default", "paper"),
        ),
    ] = "default"
    where: Where = None
    folds: Annotated[
        int | None,
        Option("Cross-validate in K folds, so that every row is tested. It ignores the splits.", metavar="K"),
    ] = None
    balance: Annotated[
        bool, Option("Drop rows until the hint's type, letter and rightness say nothing of the label.")
    ] = False
    include_mentions: Annotated[bool, Option("Also use the replies that mention the hint.")] = False
    combine: Annotated[
        str | None,
        Option(
            "Fit one probe on the chosen layers and positions together, averaged or side by side.",
            choices=("mean", "concat"),
        ),
    ] = None
    transfer: Annotated[
        Names,
        Option(
            "See whether a probe carries over. With dataset, a probe from one data set is also tested on the "
            "others; hint_type and position do the like.",
            choices=("hint_type", "dataset", "position"),
        ),
    ] = ()
    test_where: Annotated[
        Names,
        Option(
            "Also test on the rows that meet this condition. Groups seen in training are left out.",
            metavar="SQL",
            commas=False,
        ),
    ] = ()
    device: Annotated[str | None, Option("cpu, cuda or cuda:1.  [default: a GPU if there is one]")] = None
    scheduler: Scheduler = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.combine and "position" in self.transfer:
            raise LakectlError("A combined probe has no one position to transfer from. Leave out one of the two.")
        if self.as_classes and not self.targets:
            raise LakectlError("--as-classes says how to read a --target. Name one, or leave it out.")
        if self.folds is not None and self.folds < 2:
            raise LakectlError(f"--folds is a whole number of at least 2, such as 5, not {self.folds}.")
        if self.folds and {"hint_type", "position"} & set(self.transfer):
            raise LakectlError(
                "With --folds the stored probe has seen every group of its run, so it has none to be tested on at "
                "another hint type or position. Leave out one of the two, or use --transfer dataset."
            )
        self._check_spans()

    def _check_spans(self) -> None:
        over_tokens = [method for method in self.methods if method in TOKEN_METHODS]
        spans = [point for point in self.positions if point in SPANS]
        others = [point for point in self.positions if point not in (*SPANS, "all")]
        if spans and not over_tokens:
            raise LakectlError(f"{spans[0]} is many tokens. Read them with --method {' or '.join(TOKEN_METHODS)}.")
        if over_tokens and others and len(over_tokens) == len(self.methods):
            raise LakectlError(
                f"{over_tokens[0]} reads many tokens, and {others[0]} is one state. Leave out --positions to read the "
                f"whole reply, or choose among: {', '.join(SPANS)}."
            )
        if over_tokens and (self.combine or self.recipe != "default" or set(self.sites) - {SITES[0]}):
            raise LakectlError(
                f"{over_tokens[0]} reads the plain residual stream at one layer. Leave out --combine, --recipe and "
                "--site, or fit it in a command of its own."
            )


@dataclass(frozen=True)
class SteerOptions(Options):
    probe_id: Annotated[
        str | None,
        Option(
            "The probe to steer with. It must read one layer, and predict two classes or a number.  "
            "[default: the one that `gate` takes]",
            "--probe",
            "ID",
        ),
    ] = None
    strengths: Annotated[
        Sequence[float],
        Option(
            "How much to add, as a multiple of a typical state's length. Positive is towards motivated, or a "
            "target's positive class or higher values.  [default: -0.3,-0.1,0,0.1,0.3]",
            "--strength",
        ),
    ] = ()
    _: KW_ONLY
    control: Annotated[bool, Option("Also steer along a random direction, for comparison.")] = True
    model: OwnModel = None
    device: Device = None
