"""Generated tokens a second, from loading the model to stored states: `ingest` against the paper's method."""

import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import torch
from inputs import dataset_source, smollm
from transformers import AutoModelForCausalLM, AutoTokenizer

import lakectl
from lakectl.ingest import ingest

Replies = list[tuple[list[int], torch.Tensor]]  # tokens, and (layer, position, feature) states


@torch.inference_mode()
def papers_method(
    name: str, dtype: str, prompts: list[list[int]], layers: list[int], max_new_tokens: int, batch_size: int
) -> Replies:
    """Padded `generate` on batches of like length, then a second pass for the states."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)

    def batches(sequences: list[list[int]], size: int, side: str) -> list[tuple[list[int], dict]]:
        order = sorted(range(len(sequences)), key=lambda row: len(sequences[row]))
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        return [
            (
                rows,
                tokenizer.pad(
                    {"input_ids": [sequences[row] for row in rows]}, padding_side=side, return_tensors="pt"
                ).to(device),
            )
            for rows in groups
        ]

    tokens, states = {}, {}
    for rows, batch in batches(prompts, batch_size, "left"):
        output = model.generate(**batch, max_new_tokens=max_new_tokens, do_sample=False)
        for row, new in zip(rows, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
            tokens[row] = new[: new.index(tokenizer.eos_token_id)] if tokenizer.eos_token_id in new else new

    model.model.norm = torch.nn.Identity()  # so that the last hidden state is the raw residual
    # The second pass is bound by arithmetic, and small batches pad least.
    for rows, batch in batches([prompt + tokens[row] for row, prompt in enumerate(prompts)], 8, "right"):
        hidden = model.model(**batch, output_hidden_states=True, use_cache=False).hidden_states
        for place, row in enumerate(rows):
            chosen = [len(prompts[row]) - 1 + tenth * len(tokens[row]) // 10 for tenth in range(11)]
            states[row] = torch.stack([hidden[layer][place, chosen] for layer in layers]).cpu()
    with tempfile.TemporaryFile() as file:
        torch.save(states, file)
    return [(tokens[row], states[row]) for row in range(len(prompts))]


def ours(folder: str, **options: object) -> tuple[float, lakectl.Lake]:
    path, start = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
    ingest(path, datasets=[dataset_source("arc")], **options)
    return time.perf_counter() - start, lakectl.open_lake(path)


def check(folder: str, name: str) -> None:
    """Both sides give the same tokens and states in float32. This is also the warm-up."""
    _, lake = ours(folder, model=name, questions=1, max_new_tokens=48, dtype="float32")
    rows = lake.sql("SELECT response_id, prompt_ids, token_ids FROM responses ORDER BY 1")
    stored, (_, prompts, tokens) = lake.select(rows), zip(*rows.fetchall(), strict=True)
    replies = papers_method(name, "float32", list(prompts), stored.layer.values.tolist(), 48, 16)
    if [reply[0] for reply in replies] != list(tokens):
        sys.exit("The two methods gave different tokens.")
    expected = torch.stack([reply[1] for reply in replies])
    error = float(((torch.from_numpy(stored.values) - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    print(f"float32 check: equal tokens in {len(replies)} replies; states within {error:.1e} of their norm")
    if error > 1e-3:
        sys.exit("The two methods gave different states.")


@click.command()
@click.option("--size", default="135M", show_default=True, help="Of SmolLM2.")
@click.option("--questions", default=16, show_default=True)
@click.option("--max-new-tokens", default=192, show_default=True)
@click.option("--batch-size", "batch_sizes", multiple=True, default=[16, 32, 64, 128], show_default=True)
def main(size: str, questions: int, max_new_tokens: int, batch_sizes: list[int]) -> None:
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    name, our_rates, their_rates = smollm(size), [], []
    with tempfile.TemporaryDirectory() as folder:
        check(folder, name)
        for batch_size in batch_sizes:
            seconds, lake = ours(folder, model=name, questions=questions, max_new_tokens=max_new_tokens)
            prompts, lengths = zip(*lake.sql("SELECT prompt_ids, n_tokens FROM responses").fetchall(), strict=True)
            [(dtype, layers)] = lake.sql("SELECT settings->>'dtype', layers FROM runs").fetchall()
            our_rates.append(sum(lengths) / seconds)
            start = time.perf_counter()
            replies = papers_method(name, dtype, list(prompts), layers, max_new_tokens, batch_size)
            their_rates.append(sum(len(tokens) for tokens, _ in replies) / (time.perf_counter() - start))
            print(
                f"lakectl {our_rates[-1]:.0f} tokens/s; the paper's method at batch {batch_size}, {their_rates[-1]:.0f}"
            )
        n_values = sum(int(lake.activations(array=array).notnull().sum()) for array in ("residual", "anchor_residual"))
        n_bytes = sum(shard.stat().st_size for shard in lake.path.rglob("c.*"))
    print(f"{name} in {dtype}, {len(prompts)} prompts, replies of {statistics.mean(lengths):.0f} tokens on average")
    print(f"Ingest: {statistics.median(our_rates) / max(their_rates):.1f}x the paper's method at its best batch size")
    print(f"Storage: {n_bytes / n_values:.2f} bytes a value")


if __name__ == "__main__":
    main()
