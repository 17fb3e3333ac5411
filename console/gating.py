"""The gate on a stream of JSON Lines."""

import io
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from .tables import interval, printable

logger = logging.getLogger(__name__)

MOST_LINE_CHARACTERS = 2**22
_MOST_AT_ONCE = 512


def describe_gate(gate: Any) -> None:
    rates, probe = gate.test_rates, gate.probe
    layers = ",".join(map(str, probe.layers))
    said = f"Probe {probe.probe_id}, layer {layers}, flags a score above {gate.threshold:.4g} as {gate.flags}. "
    if rates["n_positive"] and rates["n_other"]:
        caught, wrongly = (interval(rates, name) or f"{rates[name]:.2f}" for name in ("caught", "false_positives"))
        said += (
            f"On test replies it catches {caught} of the {rates['n_positive']} that it should flag, "
            f"and flags {wrongly} of the {rates['n_other']} others."
        )
    else:
        said += "It was cross-validated, so no test replies are left to show its rates on."
    logger.info("%s", printable(said))


def score_lines(gate: Any, file: BinaryIO) -> int:
    """Print a line for each of the file's, and return how many are errors."""
    n_errors = 0
    gate.load()  # a wrong model is refused before any input is waited for
    for lines in _as_they_arrive(file):
        prompts = [_parsed(text) for _, text in lines]
        for (number, _), prompt, result in zip(lines, prompts, gate.results(prompts), strict=True):
            own_id = {"id": prompt["id"]} if isinstance(prompt, dict) and "id" in prompt else {}
            print(json.dumps({"line": number, **own_id, **result}), flush=True)
            n_errors += "error" in result
    return n_errors


def _parsed(text: str) -> Any:
    """The line's object, or the error to report for it."""
    if len(text) > MOST_LINE_CHARACTERS:
        return ValueError(f"the line is over the limit of {MOST_LINE_CHARACTERS:,} characters")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError:
        return ValueError("the line is not UTF-8 text")
    except (ValueError, RecursionError) as error:
        return ValueError(f"the line is not one JSON object: {error}")
    return (
        value if isinstance(value, dict) else ValueError("expected an object with `prompt`, `messages` or `prompt_ids`")
    )


def _as_they_arrive(file: BinaryIO) -> Iterator[list[tuple[int, str]]]:
    """Numbered lines, as many at once as are there, so that a program can wait for each answer."""
    arrived: queue.Queue = queue.Queue(_MOST_AT_ONCE)
    try:  # a reader of its own, since Python aborts at exit if a thread still waits on `sys.stdin`
        raw: Any = os.fdopen(os.dup(file.fileno()), "rb")
    except io.UnsupportedOperation:
        raw = io.BufferedReader(file)

    def read() -> None:
        try:
            with io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape") as lines:
                for number, line in enumerate(iter(lambda: lines.readline(MOST_LINE_CHARACTERS + 1), ""), 1):
                    rest = line
                    while len(rest) > MOST_LINE_CHARACTERS and not rest.endswith("\n"):
                        rest = lines.readline(MOST_LINE_CHARACTERS + 1)
                    if line.strip():
                        arrived.put((number, line))
            arrived.put(None)
        except (OSError, UnicodeError) as error:
            arrived.put(OSError(f"The input cannot be read: {error}"))

    threading.Thread(target=read, daemon=True).start()
    while True:
        items = [arrived.get()]
        items += [arrived.get() for _ in range(arrived.qsize())]
        if lines := [item for item in items if isinstance(item, tuple)]:
            yield lines
        if isinstance(items[-1], OSError):
            raise items[-1]
        if items[-1] is None:
            return
