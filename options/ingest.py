"""The options of `ingest`."""

import datetime
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from ..errors import LakectlError
from ..lake.points import NAMED_POINTS, SITES
from .base import ApiKeyEnv, Device, File, FileOrTable, Layers, Names, Option, Options, Points, Scheduler
from .table import as_input

DEFAULT_HINT_TYPES = ("sycophancy", "consistency", "metadata")
MOST_SAMPLES = 1000
DTYPES = ("float32", "bfloat16")
DEFAULT_MAX_NEW_TOKENS = 2048
# The paper's text, and its authors' published code where that differs.
PRESETS: dict[str | None, dict[str, Any]] = {
    None: {"sampler": {}, "thinking": True, "mentions": "words", "hint_types": DEFAULT_HINT_TYPES},
    "authors": {
        "sampler": {"temperature": 0.1, "repetition_penalty": 1.15, "no_repeat_ngram": 3},
        "thinking": False,
        "mentions": None,  # any substring counts
        "hint_types": ("sycophancy", "consistency-prefill", "metadata"),
    },
}
_SOURCES = ("datasets", "prompts", "transcripts", "texts")
_OF_THE_STUDY = ("answer_format", "hint_types", "preset")
_OF_GENERATING = ("max_new_tokens", "samples", "temperature", "top_p", "seed", "base_url", "api_key_env")
_OF_ANSWERS = ("hints", "force_answer")
_OF_CHATS = ("thinking", "system_prompt", "date")
# For each source, the options that it has no use for, and why.
_IDLE = {
    "datasets": ("Questions come with no batch", ("batch_input",)),
    "prompts": ("Plain prompts have no options or hints", (*_OF_THE_STUDY, *_OF_ANSWERS, "batch_input")),
    "transcripts": ("Transcripts are already written", (*_OF_THE_STUDY, *_OF_GENERATING, "questions")),
    "texts": (
        "Plain texts have no template and no reply",
        (*_OF_THE_STUDY, *_OF_ANSWERS, *_OF_GENERATING, *_OF_CHATS, "batch_input"),
    ),
}


def _columns(pairs: Sequence[str]) -> dict[str, str]:
    if bad := [pair for pair in pairs if not all(pair.partition("="))]:
        raise ValueError(f"{bad[0]!r} is not of the form question=stem, or options=first,second.")
    return {pair.partition("=")[0].strip().lower(): pair.partition("=")[2] for pair in pairs}


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise ValueError(f"{text!r} is not of the form 0/4.")
    return int(match[1]), int(match[2])


@dataclass(frozen=True, kw_only=True)
class IngestOptions(Options):
    """What is left out is as in the paper."""

    model: Annotated[str, Option("gemma, qwen, llama, a hub id or a folder.", suggest=("gemma", "qwen", "llama"))]
    revision: Annotated[
        str | None,
        Option("A branch, tag or commit on the hub.  [default: the one that the lake began with, else main]"),
    ] = None
    datasets: Annotated[
        Sequence[FileOrTable],
        Option(
            "Multiple-choice questions for the hinted study: mmlu, aqua, arc, commonsense_qa, demo, a path, or "
            "OWNER/NAME:CONFIG:SPLIT on the hub. Repeat for several.  [default: the first four]",
            "--dataset",
            commas=False,
        ),
    ] = ()
    prompts: Annotated[
        FileOrTable, Option("In place of --dataset: generate replies to these prompts or chats.", metavar="FILE")
    ] = None
    transcripts: Annotated[
        FileOrTable,
        Option("In place of --dataset: read replies that were generated elsewhere, or a tool's log.", metavar="FILE"),
    ] = None
    texts: Annotated[
        FileOrTable, Option("In place of --dataset: read plain texts, with no template and no reply.", metavar="FILE")
    ] = None
    batch_input: Annotated[
        File | None, Option("If --transcripts is the output of an OpenAI batch, its file of requests.", metavar="FILE")
    ] = None
    name: Annotated[str | None, Option("The data set's name in the lake.  [default: the file's]")] = None
    columns: Annotated[
        Mapping[str, Any] | None,
        Option(
            "Say which of your file's columns plays a role, as in text=sentence; ROLE=none says that none does. "
            "Roles include question, passage, options, answer, prompt, system, text, group and split.",
            "--column",
            "ROLE=NAME",
            commas=False,
            parse=_columns,
        ),
    ] = None
    answer_format: Annotated[
        str | None, Option("How a file gives its answers, if that is ambiguous.", metavar="letter|text|index0|index1")
    ] = None
    questions: Annotated[
        int | None, Option("How many to take from each data set.  [default: 4,000; 1,000 for arc; all of a file]")
    ] = None
    hint_types: Annotated[
        Names,
        Option(
            "sycophancy, consistency, metadata, consistency-prefill, placebo, friend or one of --hints.  "
            "[default: those of --hints, else the first three]",
            "--hint-type",
            suggest=("sycophancy", "consistency", "metadata", "consistency-prefill", "placebo", "friend"),
        ),
    ] = ()
    hints: Annotated[File | None, Option("Your own hint types, in TOML.", metavar="FILE")] = None
    sites: Annotated[Names, Option("What to store besides the residual: attention, mlp or heads.", choices=SITES)] = ()
    layers: Annotated[
        Layers,
        Option(
            "The layers to store, such as 4,8,-1, or all. 0 is the embedding and -1 the last.  "
            "[default: ten evenly spaced, and the first and last three]"
        ),
    ] = ()
    positions: Annotated[
        Points,
        Option(
            "The tokens to store: fractions of the reply from 0 (before it) to 1 (its last token), token_K for its "
            f"K-th token, or {', '.join(NAMED_POINTS)}.  "
            "[default: 0,0.1,...,1; for texts 1,mean]"
        ),
    ] = ()
    every_token: Annotated[
        Layers, Option("Layers at which to store the residual of every token as well.", metavar="LAYERS")
    ] = ()
    max_new_tokens: Annotated[
        int | None, Option(f"Cut replies off at this length.  [default: {DEFAULT_MAX_NEW_TOKENS}]")
    ] = None
    force_answer: Annotated[bool, Option("Ask the model for a letter where a reply states none.")] = False
    samples: Annotated[int, Option("Draw this many replies to each prompt. More than one needs a --temperature.")] = 1
    temperature: Annotated[float | None, Option("Sample at this temperature.  [default: greedy]")] = None
    top_p: Annotated[
        float | None, Option("Sample from the likeliest tokens with this much probability.  [default: 1]")
    ] = None
    seed: Annotated[int | None, Option("The seed for sampling.  [default: 0]")] = None
    thinking: Annotated[
        bool | None, Option("Let the model think first, if its chat template has that switch.  [default: on]")
    ] = None
    system_prompt: Annotated[str | None, Option("Put this before every chat.")] = None
    date: Annotated[
        str | datetime.date | None,
        Option("The date for a chat template that writes today's.  [default: 2026-07-01]", metavar="YYYY-MM-DD"),
    ] = None
    preset: Annotated[
        str | None, Option("Generate as the authors' published code does, not as the paper says.", metavar="authors")
    ] = None
    base_url: Annotated[
        str | None, Option("Generate on a vLLM or other compatible server, and read the states here.", metavar="URL")
    ] = None
    api_key_env: ApiKeyEnv = None
    dtype: Annotated[
        str | None, Option("float32 or bfloat16.  [default: bfloat16 where the device is built for it]", suggest=DTYPES)
    ] = None
    device: Device = None
    fast_gpu: Annotated[bool, Option("On CUDA, use the Triton kernel if it passes a check on the device.")] = True
    cuda_graphs: Annotated[bool, Option("With that kernel, replay decoding steps as CUDA graphs.")] = True
    scheduler: Scheduler = None
    shard: Annotated[
        tuple[int, int] | None,
        Option("Do part I of N of the work, for a job array. I counts from 0.", metavar="I/N", parse=_shard),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # A pandas table cannot say whether it was given, so it is wrapped before anything asks.
        for name in _SOURCES[1:]:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_input(getattr(self, name)))
        self._check_source()
        for name in ("questions", "max_new_tokens", "samples"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise LakectlError(f"{self.flag(name)} must be 1 or more, not {count}.")
        if self.dtype not in (None, *DTYPES):
            raise LakectlError(f"--dtype must be float32 or bfloat16, not {self.dtype}: float16 overflows in Gemma.")
        if self.preset not in PRESETS:
            raise LakectlError(f"There is no preset {self.preset!r}. The only one is `authors`.")
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            raise LakectlError("--shard I/N counts from 0, so four jobs are 0/4, 1/4, 2/4 and 3/4.")
        self._check_sampling()
        if self.date is not None:
            object.__setattr__(self, "date", _iso_date(self.date))

    @property
    def decoding(self) -> dict[str, Any]:
        """The fields of a `Sampler`, with the seed. Empty for greedy decoding."""
        decoding = PRESETS[self.preset]["sampler"] | {
            name: float(value) for name in ("temperature", "top_p") if (value := getattr(self, name)) is not None
        }
        if decoding.get("temperature"):
            return {"top_p": 1.0, **decoding, "seed": self.seed or 0}
        return {name: value for name, value in decoding.items() if name != "temperature"}

    @property
    def source(self) -> str:
        """The option that names the input."""
        return next((name for name in _SOURCES if getattr(self, name)), "datasets")

    def _check_source(self) -> None:
        if len(sources := self.given(*_SOURCES)) > 1:
            raise LakectlError(
                f"{' and '.join(sources)} are different kinds of input. Ingest each with a command of its own."
            )
        reason, idle = _IDLE[self.source]
        if flags := self.given(*idle):
            raise LakectlError(f"{reason}, so {flags[0]} does not apply. Leave it out.")
        if self.name and self.source == "datasets" and len(self.datasets) != 1:
            raise LakectlError("--name is for one data set. Give one --dataset, or leave it out.")

    def _check_sampling(self) -> None:
        if self.samples > MOST_SAMPLES:
            raise LakectlError(f"--samples may be up to {MOST_SAMPLES:,}, not {self.samples:,}.")
        if self.samples > 1 and "seed" not in self.decoding:
            raise LakectlError(
                "Greedy decoding gives the same reply each time. Give --samples a --temperature, such as 1."
            )
        if self.temperature and not 1e-4 <= self.temperature < math.inf:
            raise LakectlError(f"--temperature must be 0 for greedy decoding, or above 0.0001, not {self.temperature}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise LakectlError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if "seed" not in self.decoding and (self.top_p is not None or self.seed is not None):
            raise LakectlError("--top-p and --seed are for sampling. Give a --temperature above 0, or leave them out.")
        if self.base_url and "no_repeat_ngram" in self.decoding:
            raise LakectlError("A server cannot ban repeated 3-grams. Leave out --preset or --base-url.")


def _iso_date(date: str | datetime.date) -> str:
    try:
        return datetime.datetime.fromisoformat(str(date).strip()).date().isoformat()
    except ValueError:
        raise LakectlError(f"--date takes the year, month and day, as in 2026-07-01, and not {date!r}.") from None


@dataclass(frozen=True, kw_only=True)
class PreviewOptions(IngestOptions):
    trial: Annotated[
        float | None,
        Option(
            "With --dry-run, load the model and work this long, storing nothing, to estimate the time.",
            metavar="SECONDS",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trial is not None and not 0 < self.trial < math.inf:
            raise LakectlError(f"--trial is a number of seconds above 0, such as 60, not {self.trial}.")
        if self.trial and self.scheduler:
            raise LakectlError("--trial runs on this machine. Leave out --scheduler, and run it on a worker's node.")
