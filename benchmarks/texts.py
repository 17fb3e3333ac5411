"""From a file of 2,000 labelled texts to a fitted probe at each of four layers: lakectl, lmprobe and probelab.

Every side loads the model, runs it in the same dtype, and is scored on the same test rows. Imports are not timed.
"""

import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import baseline
import click
import numpy as np
import pandas as pd
import torch
from inputs import dataset_source, smollm, timed
from sklearn.metrics import roc_auc_score
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lakectl
from lakectl.console.tables import print_table
from lakectl.ingest import ingest
from lakectl.ingest.study.datasets import load_dataset
from lakectl.runtime.devices import default_dtype

DTYPE = default_dtype("cpu")
_BATCH = 32


def write_texts(file: Path, count: int) -> pd.DataFrame:
    """Each question of ARC with its right option and with a wrong one."""
    rows = [
        {
            "text": f"{one.question} {one.options[(ord(one.gold) - ord('A') + shift) % len(one.options)]}",
            "label": 1 - shift,
            "split": one.split,
            "group": one.question_id,
        }
        for one in load_dataset(dataset_source("arc"), count // 2).chosen
        for shift in (0, 1)
    ]
    pd.DataFrame(rows).to_csv(file, index=False)
    return pd.DataFrame(rows)


def our_states(file: Path, model: str, layers: list[int]) -> lakectl.Lake:
    lake = tempfile.mkdtemp(dir=file.parent)
    ingest(lake, model=model, texts=file, layers=layers, positions=[1], dtype=DTYPE, device="cpu")
    return lakectl.open_lake(lake)


def ours(file: Path, model: str, layers: list[int]) -> list[float]:
    lake = our_states(file, model, layers)
    return lake.fit_probes(targets="label", layers="all", methods="logistic", device="cpu")["auc"].tolist()


@torch.inference_mode()
def padded_states(file: Path, model: str, layers: list[int]) -> torch.Tensor:
    """(text, layer, feature) at each text's last token, from length-sorted batches and without the model's head."""
    ids = AutoTokenizer.from_pretrained(model)(pd.read_csv(file)["text"].tolist())["input_ids"]
    decoder = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, DTYPE)).get_decoder()
    decoder.norm, states = torch.nn.Identity(), {}  # so that the last layer is the raw residual too
    for rows, batch in baseline.batches(ids, _BATCH, "right", decoder.device):
        hidden = decoder(**batch, output_hidden_states=True, use_cache=False).hidden_states
        for place, row in enumerate(rows):
            states[row] = torch.stack([hidden[layer][place, len(ids[row]) - 1] for layer in layers]).float()
    return torch.stack([states[row] for row in range(len(ids))])


def with_probelab(file: Path, model: str, layers: list[int]) -> list[float]:
    """It takes states from any collector, so it gets them from the padded pass."""
    import probelab

    table, states = pd.read_csv(file), padded_states(file, model, layers).clone()
    test, labels, aucs = torch.tensor(table["split"] == "test"), torch.tensor(table["label"]), []
    for features in states.unbind(1):
        probe = probelab.probes.Logistic().fit(probelab.Activations(features[~test], dims="bh"), labels[~test])
        aucs.append(
            roc_auc_score(labels[test], probe.predict(probelab.Activations(features[test], dims="bh")).detach())
        )
    return aucs


def with_lmprobe(file: Path, model: str, layers: list[int]) -> list[float]:
    import lmprobe

    table = pd.read_csv(file)
    train, test = table[table["split"] != "test"], table[table["split"] == "test"]
    positive, negative = (train.loc[train["label"] == label, "text"].tolist() for label in (1, 0))
    blocks = [layer - 1 for layer in layers]  # it counts blocks from 0
    sweep = lmprobe.Probe.sweep_layers(model, positive, negative, blocks, device="cpu", dtype=DTYPE, batch_size=_BATCH)
    scores = sweep.predict_proba(test["text"].tolist())
    return [roc_auc_score(test["label"], scores[block][:, 1]) for block in blocks]


@click.command()
@click.option("--size", default="135M", show_default=True)
@click.option("--texts", "count", default=2000, show_default=True)
@click.option("--layers", "named", help="Such as 4,8.  [default: the ends of the model's four quarters]")
def main(size: str, count: int, named: str | None) -> None:
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    model = smollm(size)
    depth = AutoConfig.from_pretrained(model).num_hidden_layers
    layers = list(map(int, named.split(","))) if named else [depth * quarter // 4 for quarter in (1, 2, 3, 4)]
    sides: dict[str, Callable] = {"lakectl": ours, "lmprobe": with_lmprobe, "probelab": with_probelab}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LMPROBE_CACHE_DIR"] = f"{folder}/lmprobe"
        small, file = Path(folder, "small.csv"), Path(folder, "texts.csv")
        write_texts(small, 100).assign(text=lambda rows: "Warm up. " + rows["text"]).to_csv(small, index=False)
        write_texts(file, count)
        for side in sides.values():
            side(small, model, layers)
        fitted = {name: timed(side, file, model, layers) for name, side in sides.items()}
        (own_seconds, lake), (padded_seconds, expected) = (
            timed(side, file, model, layers) for side in (our_states, padded_states)
        )
        found = lake.select(position=1)
        row_of = {text: row for row, text in enumerate(pd.read_csv(file)["text"])}
        texts = dict(lake.sql("SELECT response_id, text FROM responses").fetchall())
        expected = expected[[row_of[texts[key]] for key in found.response_id.values]].numpy()
        error = np.mean(np.linalg.norm(found.values - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
    if error > {"float32": 1e-4, "bfloat16": 0.05}[DTYPE]:
        sys.exit(f"The states differ from the stock model's by {error:.1e} of their norm.")

    print(f"{count:,} texts, {model} in {DTYPE}, layers {layers}")
    ours_took = fitted["lakectl"][0]
    rows = [
        [name, round(seconds, 1), f"{seconds / ours_took:.2f}x", " ".join(f"{auc:.3f}" for auc in aucs)]
        for name, (seconds, aucs) in fitted.items()
    ]
    print_table(["to fitted probes", "seconds", "our lead", "test AUC by layer"], rows)
    print(
        f"\nThe states alone: {own_seconds:.1f} s against {padded_seconds:.1f} s for a padded, length-sorted pass, "
        f"{padded_seconds / own_seconds:.2f}x. They differ by {error:.1e} of their norm."
    )


if __name__ == "__main__":
    main()
