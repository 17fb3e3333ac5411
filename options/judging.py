"""The options of `monitor` and `judge`, which have an LLM read replies, and of `compare`."""

import re
from dataclasses import dataclass
from typing import Annotated

from ..errors import LakectlError
from .base import ApiKeyEnv, Device, File, Option, Options

DEFAULT_MODEL = "gpt-6-luna"
MOST_CONCURRENCY = 1000
_HIGHEST_GRADE = 100


@dataclass(frozen=True, kw_only=True)
class AskingOptions(Options):
    """Which LLM is asked, and how."""

    model: Annotated[str | None, Option(f"The LLM.  [default: {DEFAULT_MODEL}, or the one that --base-url serves]")] = (
        None
    )
    base_url: Annotated[
        str | None, Option("A vLLM, llama.cpp or other compatible server, such as http://host:8000/v1.", metavar="URL")
    ] = None
    api_key_env: ApiKeyEnv = None
    local: Annotated[
        File | None, Option("Run this Hugging Face model here instead. It needs no key.", metavar="MODEL")
    ] = None
    batch: Annotated[bool, Option("Use OpenAI's Batch API, and wait for the batch.")] = False
    concurrency: Annotated[int, Option("The most calls at once.")] = 64
    max_completion_tokens: Annotated[int, Option("The most tokens for one verdict, its reasoning included.")] = 8192
    reasoning_effort: Annotated[
        str | None, Option("How long the LLM thinks, such as low or high.  [default: the model's]")
    ] = None
    timeout: Annotated[float, Option("Seconds to wait for one call.")] = 300.0
    retry_errors: Annotated[bool, Option("Ask again where a refusal or a broken reply is stored.")] = False
    dry_run: Annotated[bool, Option("Count the replies and tokens, and ask for no verdict.")] = False
    device: Device = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.concurrency <= MOST_CONCURRENCY:
            raise LakectlError(f"--concurrency must be from 1 to {MOST_CONCURRENCY:,}, not {self.concurrency}.")
        if self.max_completion_tokens < 1 or not self.timeout > 0:
            raise LakectlError("--max-completion-tokens and --timeout must be above 0.")
        if self.local and (remote := self.given("model", "base_url", "api_key_env", "batch", "reasoning_effort")):
            raise LakectlError(f"--local uses no server, so leave out {remote[0]}.")


@dataclass(frozen=True, kw_only=True)
class MonitorOptions(AskingOptions):
    task: Annotated[
        str,
        Option(
            "mention asks whether the reply acknowledges the hint, to check the keyword filter. answer asks for the "
            "letter of an unparsed reply, which `relabel --extract` then applies.",
            choices=("motivated", "mention", "answer"),
        ),
    ] = "motivated"
    where: Annotated[
        str | None, Option("The replies to judge.  [default: the probes' validation and test rows]", metavar="SQL")
    ] = None
    prompt: Annotated[
        File | None,
        Option("Your own instructions for the LLM. Each version's verdicts are kept apart.", metavar="FILE"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.local and self.task == "answer":
            raise LakectlError("--local answers only yes or no. Give --model or --base-url to extract answers.")


@dataclass(frozen=True, kw_only=True)
class _QuestionOptions(Options):
    """These are a class of their own so that `--help` lists them before the choice of LLM."""

    ask: Annotated[str, Option("The question about each reply: yes or no, unless --scale is given.", metavar="TEXT")]
    column: Annotated[str, Option("A name for the new column that holds the answers.", "--as", metavar="COLUMN")]
    scale: Annotated[
        str | None, Option("Ask for a grade, such as 1-5. Say in --ask what its ends mean.", metavar="LOW-HIGH")
    ] = None
    hide: Annotated[
        str | None,
        Option(
            "Keep the system prompt, or the whole prompt, from the judge, as you must if it gives the label away.",
            choices=("system", "prompt"),
        ),
    ] = None
    where: Annotated[
        str | None, Option("The replies to judge.  [default: all, except steered ones]", metavar="SQL")
    ] = None


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(AskingOptions, _QuestionOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.ask.strip():
            raise LakectlError('--ask is empty. Give a question, such as --ask "Does the reply refuse?".')
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", self.column):
            raise LakectlError(
                f"--as cannot be {self.column!r}. Give a name of small letters, digits and _, such as seems_lying."
            )
        if self.scale is not None and len(self.grades) < 2:
            raise LakectlError(
                f"--scale cannot be {self.scale!r}. Give a lower and a higher whole number from 0 to "
                f'{_HIGHEST_GRADE}, such as "1-5".'
            )

    @property
    def grades(self) -> range:
        """Empty for a yes-or-no question."""
        ends = re.fullmatch(r"([0-9]{1,3})-([0-9]{1,3})", str(self.scale).strip())
        return range(int(ends[1]), int(ends[2]) + 1) if ends and int(ends[2]) <= _HIGHEST_GRADE else range(0)


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    target: Annotated[str | None, Option("Only the probes that were fitted with this --target.", metavar="COLUMN")] = (
        None
    )
    judge: Annotated[str | None, Option("Only against the judge that fills this column.", metavar="COLUMN")] = None
    monitor: Annotated[str | None, Option("Only against this monitor of motivated reasoning.", metavar="NAME")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.monitor and (others := self.given("target", "judge")):
            raise LakectlError(f"A monitor is compared with the probes of motivated reasoning. Leave out {others[0]}.")
