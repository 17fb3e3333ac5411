"""Each verb through the command line and through Python, with peak memory, at a small size and at ten times it.

The models are random or mocks, so the time is lakectl's own. The other scripts time the engine and RFM.
"""

import json
import logging
import multiprocessing
import os
import resource
import shlex
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stderr
from pathlib import Path

import click
from inputs import CACHE, run_lakectl, timed
from interface_steps import LAKE, WITH_A_MODEL, WITHOUT_A_MODEL, first_probe, lake
from mock_openai import MockOpenAI, completion

from lakectl.console.tables import print_table

STUDIES = {"lake": WITHOUT_A_MODEL, "model": WITH_A_MODEL}
_IMPORTED = ("ingest.pipeline", "probes.sweep.pipeline", "probes.live.steer", "ingest.judge.local", "query.report")
_CONTENTS = (
    "SELECT response_id, hash(text), answer, category FROM responses ORDER BY ALL",
    "SELECT task, method, n_test, round(auc, 3) FROM probe_results ORDER BY ALL",
    "SELECT count(*), count(score) FROM monitor_scores",
    "SELECT count(*) FROM token_scores",
    "SELECT count(*) FROM answer_probabilities",
)


def answer_at_once(reply: str, _: int, request: dict) -> tuple:
    fields = request["response_format"]["json_schema"]["schema"]["properties"]
    [flag], score = fields.keys() - {"reasoning", "score"}, len(reply) % 100 / 100
    return completion(json.dumps({"reasoning": "So it seems.", flag: score > 0.5, "score": score}))


def apart(work: Callable[..., object], *arguments: object) -> object:
    """In a process that has our imports and a peak of its own."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(work, arguments)


def call(study: str, name: str) -> tuple[float, int]:
    """Seconds with the opening of the lake, and the bytes that it adds to the process."""
    logging.disable(logging.WARNING)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):  # for the progress bars
        seconds, _ = timed(STUDIES[study].steps[name].call)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def command(words: str) -> str:
    words = words.format(url=os.environ["MOCK_LLM"], probe=first_probe() if "{probe}" in words else None)
    seconds, peak = run_lakectl(*shlex.split(words), "--lake", LAKE)
    return f"{seconds:.1f} s, {peak / 1e6:,.0f} MB"


def measure(study: str, n_replies: int) -> dict[str, list[str]]:
    cells, contents = {}, []
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        sides = of_commands, of_calls = [Path(folder, "commands"), Path(folder, "calls")]
        for side in sides:
            side.mkdir()
        apart(STUDIES[study].prepare, n_replies, sides)
        for name, step in STUDIES[study].steps.items():
            with chdir(of_commands):
                whole = command(step.words) if step.words else ""
            with chdir(of_calls):
                seconds, added = apart(call, study, name)
            cells[name] = [whole, f"{seconds:.1f} s, +{added / 1e6:,.0f} MB"]
            print(f"{n_replies:,} replies, {name}:", *cells[name], sep="   ", file=sys.stderr)
        for side in sides:
            with chdir(side):
                contents.append([lake().sql(query).fetchall() for query in _CONTENTS])
    if contents[0] != contents[1]:
        sys.exit("The commands and the calls left different lakes.")
    return cells


@click.command()
@click.argument("studies", nargs=-1, type=click.Choice(STUDIES))
@click.option("--scale", "scales", multiple=True, default=[1, 10], show_default=True, help="Times the smaller size.")
def main(studies: tuple[str, ...], scales: list[int]) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    multiprocessing.set_forkserver_preload(["__main__", *(f"lakectl.{name}" for name in _IMPORTED)])
    with MockOpenAI(answer_at_once) as server:
        os.environ["MOCK_LLM"] = server.url
        for name in studies or STUDIES:
            study = STUDIES[name]
            sizes = [scale * study.n_replies for scale in scales]
            tables = [measure(name, size) for size in sizes]
            print(f"\n{study.title}")
            columns = [f"{way}, {size:,} replies" for size in sizes for way in ("command", "Python")]
            rows = ([step, *(cell for table in tables for cell in table[step])] for step in study.steps)
            print_table(["", *columns], rows)


if __name__ == "__main__":
    main()
