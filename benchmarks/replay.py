"""`capture`, `--transcripts` and the gate against a padded, length-sorted forward pass of the whole model."""

import logging
import statistics
import sys
import tempfile
from pathlib import Path

import baseline
import click
from inputs import smollm, timed

import lakectl
from ingest import load, ours, replies_of
from lakectl.ingest import ingest
from lakectl.probes import Gate
from lakectl.runtime.devices import default_dtype

DTYPE = default_dtype("cpu")
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03}[DTYPE]


def padded(name: str, prompts: list, replies: list, layers: list[int]) -> tuple[float, list]:
    """At the better of two batch sizes, with the loading."""
    loading, model = timed(load, name, DTYPE)
    seconds, states = min(
        (timed(baseline.read_states, model, prompts, replies, layers, size) for size in (4, 16)),
        key=lambda pair: pair[0],
    )
    return loading + seconds, states


def compare_replay(folder: Path, name: str, questions: int, limit: int) -> None:
    _, lake = ours(str(folder), "arc", model=name, questions=questions, max_new_tokens=limit, layers=[0])
    lake.export(folder / "replies.jsonl", overwrite=True)
    prompts, replies, _ = replies_of(lake)
    transcripts, _ = timed(
        ingest,
        folder / f"{limit}.lake",
        model=name,
        transcripts=folder / "replies.jsonl",
        device="cpu",
    )
    layers = lakectl.open_lake(folder / f"{limit}.lake").info()[0]["layers"]
    capture, _ = timed(lake.capture, layers=layers, device="cpu")
    theirs, expected = padded(name, prompts, replies, layers)
    if baseline.errors(replies_of(lake)[2].values, expected).mean() > TOLERANCE:
        sys.exit("The two methods gave different states.")
    print(
        f"{len(prompts)} prompts, replies of {statistics.mean(map(len, replies)):.0f} tokens: a padded "
        f"pass {theirs:.1f} s, "
        f"capture {capture:.1f} s ({theirs / capture:.1f}x), --transcripts {transcripts:.1f} s "
        f"({theirs / transcripts:.1f}x)",
        flush=True,
    )


def compare_gate(folder: Path, name: str) -> None:
    """On prompts that share only their template, as live ones do."""
    options = {"questions": 64, "hint_types": "friend", "max_new_tokens": 1, "force_answer": True, "positions": 0}
    _, lake = ours(str(folder), "arc", model=name, **options)
    [run] = lake.info()
    middle = run["layers"][(len(run["layers"]) - 1) // 2]
    [probe_id] = lake.fit_probes(tasks="motivated-vs-rest", hint_types="pooled", layers=middle, methods="rfm")[
        "probe_id"
    ]
    query = (
        "SELECT first(prompt_ids ORDER BY response_id) FROM responses WHERE hint IS NOT NULL GROUP BY "
        "question_id ORDER BY question_id"
    )
    prompts, gate = [ids for (ids,) in lake.sql(query).fetchall()], Gate(probe_id, lake, device="cpu")
    gate(prompts[:2])
    model = load(name, DTYPE)
    theirs = min(
        timed(baseline.read_states, model, prompts, [[]] * len(prompts), [middle], size)[0] for size in (4, 16)
    )
    seconds, _ = timed(gate, prompts)
    latency = statistics.median(timed(gate, [prompt])[0] for prompt in prompts[:15])
    writer = Gate(probe_id, lake, generate=True, fpr=0, max_new_tokens=192, device="cpu")
    writer.load()
    writing, results = timed(writer, prompts[:32])
    print(
        f"Gate at layer {middle} of {name}, {len(prompts)} prompts: {seconds:.1f} s against {theirs:.1f} s, "
        f"{theirs / seconds:.1f}x; one prompt takes {1000 * latency:.0f} ms; it costs "
        f"{seconds / len(prompts) / (writing / len(results)):.0%} of generating up to 192 tokens"
    )


@click.command()
@click.option("--size", default="135M", show_default=True)
def main(size: str) -> None:
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        compare_replay(Path(folder), smollm(size), questions=6, limit=16)
        compare_replay(Path(folder), smollm(size), questions=2, limit=320)
        compare_gate(Path(folder), smollm(size))


if __name__ == "__main__":
    main()
