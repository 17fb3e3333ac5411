"""Ingest beside transformers' `generate_batch` and llama.cpp. Those two only generate: they keep no states."""

import logging
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import click
import openai
from inputs import ROOT, smollm, timed
from transformers import ContinuousBatchingConfig, GenerationConfig

from ingest import load, ours, replies_of
from lakectl.runtime.devices import default_dtype

sys.path.append(str(ROOT / "tests"))
from servers import LLAMA_SERVER, llama_server


def generate_batch(name: str, prompts: list[list[int]], limit: int) -> int:
    config = GenerationConfig(max_new_tokens=limit, do_sample=False, eos_token_id=2, pad_token_id=2)
    batching = ContinuousBatchingConfig(max_memory_percent=0.1, max_batch_tokens=512)
    outputs = load(name, default_dtype("cpu")).generate_batch(prompts, config, batching)
    return sum(len(output.generated_tokens) for output in outputs.values())


def llama_cpp(url: str, prompts: list[list[int]], limit: int) -> int:
    with openai.OpenAI(base_url=url, api_key="none") as client, ThreadPoolExecutor(len(prompts)) as pool:
        replies = pool.map(
            lambda ids: client.post(
                "/completions", body={"prompt": ids, "max_tokens": limit, "temperature": 0}, cast_to=object
            ),
            prompts,
        )
        return sum(reply["usage"]["completion_tokens"] for reply in replies)


@click.command()
@click.option("--size", default="135M", show_default=True)
@click.option("--questions", default=2, show_default=True)
@click.option("--max-new-tokens", "limit", default=64, show_default=True)
def main(size: str, questions: int, limit: int) -> None:
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    name = smollm(size)
    with tempfile.TemporaryDirectory() as folder:
        ours(folder, "arc", model=name, questions=1, max_new_tokens=2)
        seconds, lake = ours(folder, "arc", model=name, questions=questions, max_new_tokens=limit)
        prompts, replies, _ = replies_of(lake)
    print(
        f"{size}, {len(prompts)} prompts, tokens a second: lakectl {sum(map(len, replies)) / seconds:.0f}", flush=True
    )
    for n_slots in (13, len(prompts)) if LLAMA_SERVER else ():
        with llama_server(name, n_slots, 512) as url:
            seconds, n_tokens = timed(llama_cpp, url, prompts, limit)
        print(f"  llama.cpp with {n_slots} slots, once it has loaded: {n_tokens / seconds:.0f}", flush=True)
    seconds, n_tokens = timed(generate_batch, name, prompts, limit)
    print(f"  generate_batch: {n_tokens / seconds:.0f}")


if __name__ == "__main__":
    main()
