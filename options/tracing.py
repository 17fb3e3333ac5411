"""The options of `trace`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from ..errors import LakectlError
from .base import Device, Option, Options, OwnModel, Points, Runs, Where


@dataclass(frozen=True)
class TraceOptions(Options):
    probe_id: Annotated[
        str | None, Option("Score each token with this probe. The view `token_scores` has the result.", "--probe", "ID")
    ] = None
    where: Where = None
    _: KW_ONLY
    answers: Annotated[
        bool,
        Option(
            "Cut each reply short at several points, and ask the model for its answer there. The view "
            "`answer_probabilities` has the result."
        ),
    ] = False
    positions: Annotated[
        Points, Option("Where --answers cuts, as fractions of the reply.  [default: 0,0.1,...,1]")
    ] = ()
    runs: Runs = ()
    model: OwnModel = None
    device: Device = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.probe_id) == bool(self.answers):
            raise LakectlError(
                "Give either --probe ID, for a probe's score at each token, or --answers, for the model's own answer "
                "along each reply. `SELECT probe_id, task, layer, position FROM probes` lists the probes."
            )
        if self.probe_id and self.positions:
            raise LakectlError("A probe is traced at every token. Leave out --positions, which is for --answers.")
