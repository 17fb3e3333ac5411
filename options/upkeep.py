"""The options of the verbs that work on what a lake already holds."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from ..errors import LakectlError
from ..lake.points import NAMED_POINTS, SITES
from .base import ApiKeyEnv, Device, File, Layers, Names, Option, Options, OwnModel, Points, Runs, Where


@dataclass(frozen=True, kw_only=True)
class CaptureOptions(Options):
    runs: Runs = ()
    sites: Annotated[
        Names,
        Option(
            "The sites to add to: residual, attention, mlp or heads. A new site gets the residual's layers and "
            "positions, unless you name others.  [default: those that the run stores]",
            choices=SITES,
        ),
    ] = ()
    layers: Annotated[Layers, Option("Layers to add at every stored position, such as 4,8,-1, or all.")] = ()
    positions: Annotated[
        Points,
        Option(
            "Positions to add at every stored layer: fractions of the reply from 0 to 1, token_K, or "
            f"{', '.join(NAMED_POINTS)}."
        ),
    ] = ()
    every_token: Annotated[Layers, Option("Layers at which to add the state of every token.", metavar="LAYERS")] = ()
    model: OwnModel = None
    device: Device = None


@dataclass(frozen=True)
class RelabelOptions(Options):
    corrections: Annotated[
        File | None,
        Option("Your corrections: a table of response_id and answer, which is a letter or none.", "--from", "FILE"),
    ] = None
    _: KW_ONLY
    extract: Annotated[bool, Option("Have an LLM read the answer from each unparsed reply.")] = False
    model: Annotated[str | None, Option("The LLM for --extract.  [default: as for `monitor`]")] = None
    base_url: Annotated[str | None, Option("A vLLM or other compatible server for --extract.", metavar="URL")] = None
    api_key_env: ApiKeyEnv = None
    where: Where = None
    dry_run: Annotated[bool, Option("Show what would change, and change nothing.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corrections and self.given("extract", "where"):
            raise LakectlError("--from names its own replies and answers. Leave out --extract and --where.")
        if not self.extract and self.given("model", "base_url", "api_key_env"):
            raise LakectlError("--model, --base-url and --api-key-env are for --extract. Add it, or leave them out.")


@dataclass(frozen=True)
class ExportOptions(Options):
    output: Annotated[File, Option("The file to write. Its suffix picks the format.", "output")]
    where: Where = None
    _: KW_ONLY
    layers: Annotated[
        Layers, Option("The layers to write.  [default: all; for .parquet, none unless --positions is given]")
    ] = ()
    positions: Annotated[
        Points, Option("The positions to write.  [default: all; for .parquet, none unless --layers is given]")
    ] = ()
    site: Annotated[
        str | None, Option("The site to write.  [default: residual; for .lake, all sites]", choices=SITES)
    ] = None
    overwrite: Annotated[bool, Option("Replace a file that exists.")] = False


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    repair: Annotated[
        bool, Option("Rebuild what can be rebuilt, and set aside the rest so that it can be made again.")
    ] = False
    replay: Annotated[
        int, Option("Also run N replies through the plain transformers model, and compare their states.", metavar="N")
    ] = 0
    model: OwnModel = None
    device: Device = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replay < 0:
            raise LakectlError(f"--replay is a number of replies, so it cannot be {self.replay}.")


@dataclass(frozen=True)
class DeleteOptions(Options):
    run_or_probe_id: Annotated[
        str, Option("A run's name, a probe's id, or a data set that has one run.", "run_or_probe_id")
    ]
    _: KW_ONLY
    yes: Annotated[bool, Option("Delete without asking.")] = False


@dataclass(frozen=True)
class MergeOptions(Options):
    other_lake: Annotated[File, Option("A folder or an s3:// URL. It is only read.", "other_lake")]
