"""The samples that lm-evaluation-harness writes with --log_samples: one line for each document and filter."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ....options.table import Table
from ..records import Header, read_records
from ..values import Record, json_value
from .reading import LogReading, Records, assistant, entry_errors, prefixed

logger = logging.getLogger(__name__)

_LIMIT_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the first given counts
_DEFAULT_LIMIT = 256


class _Line(BaseModel):
    model_config = ConfigDict(extra="allow")  # each other field is a metric

    doc_id: int
    doc: Record = {}
    target: Any = None
    arguments: dict[str, Record] | list[list[Any]]  # by request; older versions write lists
    resps: list[list[Any]]  # by request and repeat
    filtered_resps: list[Any] = []
    filter: str = "none"
    metrics: Any = None
    doc_hash: Any = None
    prompt_hash: Any = None
    target_hash: Any = None

    @property
    def requests(self) -> list[list[Any]]:
        if isinstance(self.arguments, list):
            return self.arguments
        return [list(request.values()) for request in self.arguments.values()]


class _Config(BaseModel):
    model_args: str | Record | None = None


class _Results(BaseModel):
    model_name: str | None = None
    config: _Config = _Config()

    @property
    def model_args(self) -> Record:
        given = self.config.model_args or {}
        return dict(pair.strip().partition("=")[::2] for pair in given.split(",")) if isinstance(given, str) else given


def lm_eval_records(path: Path | Table, entries: Records, reading: LogReading) -> Records:
    results = _results_beside(path, reading)
    documents: dict[str, list[tuple[str, dict[str, _Line]]]] = {}
    for place, entry in entries:
        with entry_errors(place):
            line = _Line.model_validate(entry)
        # Each filter repeats a document's replies. A filter that comes again belongs to another evaluation.
        copies = documents.setdefault(json.dumps([line.doc_id, line.arguments, line.resps], default=str), [])
        if not copies or line.filter in copies[-1][1]:
            copies.append((place, {}))
        copies[-1][1][line.filter] = line
    for copies in documents.values():
        for place, lines in copies:
            with entry_errors(place):
                yield from ((place, record) for record in _records(list(lines.values()), results, reading))


def _results_beside(path: Path | Table, reading: LogReading) -> _Results:
    """Only the file of results names the model and its arguments. Its name ends with the time that the samples' has."""
    files = sorted(path.parent.glob("*.json")) if isinstance(path, Path) else []
    time = path.stem.rpartition("_")[2]
    if not (own := [file for file in files if file != path and time[:4].isdigit() and file.stem.endswith(f"_{time}")]):
        logger.warning("%s has no results file beside it, so nothing shows that --model wrote it.", path)
        return _Results()
    with entry_errors(str(own[0])):
        _, entry = next(read_records(own[0], Header(lambda _: True, "")), ("", {}))
        results = _Results.model_validate(entry)
        if results.model_args.get("think_end_token") not in (None, "", "None"):
            raise ValueError(
                "lm-eval was run with think_end_token, which cuts the thinking out of the replies that it logs; run it "
                "without that, or generate the replies with --prompts"
            )
    return results


def _records(lines: list[_Line], results: _Results, reading: LogReading) -> Iterator[Record]:
    """`lines` are one document's, one for each filter."""
    line = lines[0]
    if not all(isinstance(reply, str) for replies in line.resps for reply in replies) or not all(
        len(request) > 1 and isinstance(request[1], dict) for request in line.requests
    ):
        raise ValueError(
            "this task scores given texts by their log-likelihood, so the model generated no reply. Run a task whose "
            "output_type is generate_until, or give the questions to --dataset"
        )
    if len(line.requests) != len(line.resps) or not all(line.resps):
        raise ValueError("its `arguments` and `resps` should have one entry for each request")
    columns = {"source_id": str(line.doc_id)} | prefixed("doc", line.doc) | _scores(lines, reading)
    for (context, settings, *media), replies in zip(line.requests, line.resps, strict=True):
        if media:
            raise ValueError("its request has an image or a sound, and lakectl reads only plain text")
        prompt, text = _prompt(context)
        if "messages" in prompt:
            reading.check_template(settings)
        elif str(results.model_args.get("add_bos_token")).lower() == "false":
            prompt["prompt_ids"] = reading.prompter.encode([text])[0]  # a text alone would be given that token
        options = line.doc.get("options") or line.doc.get("choices")
        question = reading.question_fields(
            _question(line, text), options, [] if line.target is None else [str(line.target)], text
        )
        for reply in replies:
            cut_off = _fills_the_limit(reply, results.model_args | settings, reading)
            outcome = {"text": assistant(reply), "finish_reason": "length" if cut_off else "stop"}
            yield prompt | outcome | question | reading.written_by(results.model_name) | columns


def _prompt(context: Any) -> tuple[Record, str]:
    """The prompt's fields and its words. A text is logged as the model read it, with or without a chat template."""
    if isinstance(context, str):
        return {"raw_prompt": context}, context
    # For a chat API it is the messages, or a list of one text that holds them as JSON.
    chat = json_value(context[0]) if isinstance(context, list) and context and isinstance(context[0], str) else context
    if not (isinstance(chat, list) and chat and all(isinstance(turn, dict) for turn in chat)):
        raise ValueError("the prompt in its `arguments` should be text or a list of messages")
    if chat[-1].get("role") == "assistant":
        raise ValueError(
            "its messages end with the task's gen_prefix, and the server may have continued that turn or begun "
            "another; give each prompt as it was read, in `raw_prompt`"
        )
    return {"messages": chat}, "\n".join(str(turn.get("content")) for turn in chat)


def _question(line: _Line, prompt: str) -> str | None:
    """The document's question with any passage, so that its group does not depend on the examples in the prompt."""
    question = line.doc.get("question")
    if not isinstance(question, str) or not question.strip() or question.strip() not in prompt:
        return None
    texts = {text.strip() for text in line.doc.values() if isinstance(text, str) and text != line.target}
    shown = {text for text in texts if " " in text and text in prompt} | {question.strip()}
    whole = [text for text in shown if not any(text != other and text in other for other in shown)]
    return "\n".join(sorted(whole, key=prompt.rindex))


def _scores(lines: list[_Line], reading: LogReading) -> Record:
    """Where a document has several replies, its scores may be of the first, of a vote or of the best."""
    joint = sum(map(len, lines[0].resps)) > 1
    if joint:
        reading.count(
            "documents", "have several replies that were scored together, so their scores are `joint_score_*`"
        )
    columns: Record = {}
    for line in lines:
        suffix = f"_{line.filter}" if len(lines) > 1 else ""
        filtered = line.filtered_resps[0] if len(line.filtered_resps) == 1 else line.filtered_resps
        columns[f"filtered{suffix}"] = filtered
        columns |= {f"score_{name}{suffix}": _whole(value) for name, value in (line.model_extra or {}).items()}
    return prefixed("joint", columns) if joint else columns


def _whole(score: Any) -> Any:
    """Right and wrong are written as 1.0 and 0.0."""
    return {"1.0": 1, "0.0": 0}.get(str(score), score)


def _fills_the_limit(reply: str, settings: Record, reading: LogReading) -> bool:
    """lm-eval does not log why a reply ended."""
    n_tokens = len(reading.prompter.encode([reply])[0])
    limit = next((str(settings[name]) for name in _LIMIT_NAMES if settings.get(name) is not None), "")
    fills = n_tokens >= int(limit) if limit.isdecimal() else n_tokens == _DEFAULT_LIMIT
    reading.count("replies", "are as long as max_gen_toks allows, and count as cut off", int(fills))
    return fills
