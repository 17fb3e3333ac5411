"""Storing every token at one layer of a real model: the time it adds, its bytes, and memory at ten times as many."""

import json
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import torch
from inputs import dataset_source, run_lakectl, run_python, smollm, timed
from transformers import AutoModelForCausalLM

import lakectl
from lakectl.ingest import ingest
from lakectl.runtime.devices import default_dtype

STREAM = """
import sys, lakectl
from lakectl.probes import StateBatches
tokens = lakectl.open_lake(sys.argv[1]).tokens(lazy=True)
batches = StateBatches(tokens, 1024, ["token_id"], buffer_bytes=2**24)
assert sum(len(batch["states"]) for batch in batches) == len(tokens)
"""
FIT = """
import sys, lakectl
from lakectl.probes.estimators import token_batches
token_batches.KEPT_ON_A_CPU = 2**24
[auc] = lakectl.open_lake(sys.argv[1]).fit_probes(targets="label", methods="attention", device="cpu")["auc"]
assert auc > 0.9, f"The probe has not found the word: its AUC is {auc}."
"""


@torch.no_grad()
def error_against_stock(lake: lakectl.Lake, model: Any, layer: int) -> float:
    """The mean error of a few replies' tokens, as a share of each state's norm."""
    errors = []
    for row in lake.sql("FROM responses ORDER BY response_id LIMIT 3").to_dicts():
        ids = torch.tensor([row["prompt_ids"] + row["token_ids"]])
        expected = model(ids, output_hidden_states=True).hidden_states[layer][0].numpy()
        found = lake.tokens([row["response_id"]]).values
        errors.append(np.mean(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    return float(np.max(errors))


def compare_times(folder: Path, layer: int, repeats: int, **options: Any) -> None:
    def run(every_token: list[int], **changes: Any) -> tuple[tuple[float, float], lakectl.Lake]:
        path, start = tempfile.mkdtemp(dir=folder), time.process_time()
        seconds, _ = timed(ingest, path, every_token=every_token, **options | changes)
        return (seconds, time.process_time() - start), lakectl.open_lake(path)

    run([layer], questions=1, max_new_tokens=2)
    rounds = [(run([]), run([layer])) for _ in range(repeats)]
    medians = np.median([[times for times, _ in pair] for pair in rounds], axis=0)
    for clock, (without, with_tokens) in zip(("Ingest", "Its CPU time"), medians.T, strict=True):
        print(f"{clock}: {without:.1f} s, and {with_tokens:.1f} s with every token: {with_tokens / without - 1:+.1%}")

    plain, lake = (lake for _, lake in rounds[-1])
    query = "SELECT token_ids FROM responses ORDER BY response_id"
    if plain.sql(query).fetchall() != lake.sql(query).fetchall():
        print("Some replies differ between the two, since rounding in bfloat16 depends on the batch.")
    error = error_against_stock(
        lake, AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32), layer
    )
    print(f"The tokens' states are within {error:.1e} of the stock model's in float32")
    if not error <= (1e-3 if options["dtype"] == "float32" else 0.08):
        sys.exit("That is too far.")

    [run_info], (n_tokens, width) = lake.info(), lake.tokens(lazy=True).shape
    arrays = Path(lake.path).glob("runs/*.tokens/*/residual/zarr.json")
    n_rows = sum(json.loads(array.read_text())["shape"][0] for array in arrays)
    print(
        f"{n_tokens:,} tokens lie in {n_rows:,} rows. Bytes a value: {run_info['token_bytes'] / (n_rows * width):.2f} "
        f"stored, and {run_info['token_bytes'] / (n_tokens * width):.2f} with shared beginnings counted for each reply"
    )


def compare_memory(folder: Path, model: str, dtype: str, n_texts: int) -> None:
    """Texts at the first layer, so that many tokens take little time. Every block is as full at both sizes.

    Streaming and the fit each keep states up to a limit, which is lowered to 16 MB here so that both sizes reach it.
    """
    random, words = np.random.default_rng(0), (Path(__file__).parents[1] / "README.md").read_text().split()
    peaks = []
    for count in (n_texts, 10 * n_texts):
        texts, lake = folder / f"texts-{count}.jsonl", folder / f"{count}.lake"
        labels = np.arange(count) % 2
        drawn = [random.permutation([*random.choice(words, 49), ["river", "volcano"][label]]) for label in labels]
        pd.DataFrame({"text": map(" ".join, drawn), "label": labels}).to_json(texts, orient="records", lines=True)
        options = ["--layers", 1, "--every-token", 1, "--dtype", dtype, "--device", "cpu", "--lake", lake]
        _, of_ingest = run_lakectl("ingest", "--model", model, "--texts", texts, *options)
        _, of_streaming = run_python("-c", STREAM, lake)
        _, of_fit = run_python("-c", FIT, lake)
        n_tokens, width = lakectl.open_lake(lake).tokens(lazy=True).shape
        print(
            f"{n_tokens:,} tokens ({4 * n_tokens * width / 1e6:,.0f} MB in float32): ingest peaks at "
            f"{of_ingest / 1e6:,.0f} MB, streaming at {of_streaming / 1e6:,.0f} MB, a fit at {of_fit / 1e6:,.0f} MB",
            flush=True,
        )
        peaks.append(np.array([of_ingest, of_streaming, of_fit]))
    growth = "ingest {:+.0%}, streaming {:+.0%}, the attention probe {:+.0%}".format(*(peaks[1] / peaks[0] - 1))
    print(f"Peak memory at ten times the tokens: {growth}")


@click.command()
@click.option("--model", default=smollm("135M"), show_default=True)
@click.option("--layer", default=15, show_default=True, help="Not the last, which the check cannot read.")
@click.option("--dtype", default=default_dtype("cpu"), show_default=True)
@click.option("--questions", default=3, show_default=True, help="Each gives 13 prompts. 0 skips the timing.")
@click.option("--max-new-tokens", default=64, show_default=True)
@click.option("--repeats", default=3, show_default=True)
@click.option("--texts", default=384, show_default=True, help="The smaller size for memory. 0 skips it.")
def main(model: str, layer: int, dtype: str, questions: int, max_new_tokens: int, repeats: int, texts: int) -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        if questions:
            options = {"model": model, "dtype": dtype, "questions": questions, "max_new_tokens": max_new_tokens}
            compare_times(Path(folder), layer, repeats, datasets=[dataset_source("arc")], device="cpu", **options)
        if texts:
            compare_memory(Path(folder), model, dtype, texts)


if __name__ == "__main__":
    main()
