"""`trace` against plain forward passes of the stock model, on a CPU. Every time includes loading the model.

The padded pass is the stock decoder in the same dtype, on batches of replies of like length. It computes no logits,
keeps no cache and stores nothing. It is timed twice: whole, as it is usually run, and with the blocks after the
probe's layer taken off, which leaves `trace` only its kernels and its shared prefixes to gain by.
"""

import logging
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import baseline
import click
import numpy as np
import torch
from inputs import ROOT, dataset_source, smollm, timed

import lakectl
from ingest import load
from lakectl.ingest import ingest
from lakectl.ingest.model.checkpoint import find_checkpoint
from lakectl.ingest.model.template import Prompter
from lakectl.ingest.study.labeller import answer_cue
from lakectl.runtime.devices import default_dtype

# bfloat16 rounds differently in each kernel. Scores that were shifted by one token would differ by about 1.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


def worst_error(traced: list[list[float]], expected: list[np.ndarray]) -> float:
    """The root mean square difference in the reply where it is largest, in standard deviations of all scores."""
    spread, errors = np.concatenate([scores[1:] for scores in expected]).std(), []
    for found, scores in zip(traced, expected, strict=True):
        scales = np.full(len(scores), spread)
        scales[0] = max(spread, abs(scores[0]))  # the first token has a far larger state than the others
        errors.append(np.sqrt(np.mean(((found - scores) / scales) ** 2)))
    return np.max(errors)


@dataclass(frozen=True)
class Contest:
    lake: lakectl.Lake
    model: str
    dtype: str
    batch_size: int

    def scores(self, probe_id: str, where: str, title: str) -> None:
        rows = self.lake.sql(f"SELECT prompt_ids || token_ids FROM responses WHERE {where} ORDER BY response_id")
        sequences, probe = [ids for (ids,) in rows.fetchall()], self.lake.probe(probe_id)
        seconds, _ = timed(self.lake.trace, probe_id, where, device="cpu")
        whole, expected = timed(self._padded_scores, sequences, probe, cut=False)
        cut, _ = timed(self._padded_scores, sequences, probe, cut=True)
        traced = self.lake.sql(f"""
            SELECT list(score ORDER BY token_index) FROM token_scores JOIN responses USING (response_id)
            WHERE {where} GROUP BY response_id ORDER BY response_id
        """).fetchall()
        error = worst_error([found for (found,) in traced], expected)
        self._check(error, "scores")
        print(
            f"{title}: {len(sequences)} replies, {sum(map(len, sequences)):,} tokens. trace {seconds:.1f} s; "
            f"padded pass {whole:.1f} s ({whole / seconds:.1f}x); padded pass cut at the probe's layer {cut:.1f} s "
            f"({cut / seconds:.1f}x). The worst reply's scores differ by {error:.1g} standard deviations.",
            flush=True,
        )

    def answers(self, where: str) -> None:
        rows = self.lake.sql(f"FROM responses WHERE {where} ORDER BY response_id").to_dicts()
        seconds, _ = timed(self.lake.trace, answers=True, where=where, device="cpu")
        theirs, expected = timed(self._plain_answers, rows)
        found = self.lake.sql("FROM answer_probabilities ORDER BY response_id, position, option").df()["probability"]
        # Logits in bfloat16 are an eighth apart, so single probabilities are too coarse to compare.
        error = np.sqrt(np.mean((found.to_numpy() - expected) ** 2))
        self._check(error, "probabilities")
        print(
            f"Answers at 11 positions of {len(rows)} replies: trace {seconds:.1f} s; a pass for each position "
            f"{theirs:.1f} s ({theirs / seconds:.1f}x). The probabilities differ by {error:.1g} (root mean square)."
        )

    def _check(self, error: float, what: str) -> None:
        if not error <= TOLERANCES[self.dtype]:
            sys.exit(f"The two methods gave different {what}, by {error:.1e}.")

    @torch.inference_mode()
    def _padded_scores(self, sequences: list[list[int]], probe: Any, cut: bool) -> list[np.ndarray]:
        decoder, [layer], scores = load(self.model, self.dtype).get_decoder(), probe.layers, {}
        if cut:
            decoder.layers, decoder.norm = decoder.layers[:layer], torch.nn.Identity()
        for rows, batch in baseline.batches(sequences, self.batch_size, "right", decoder.device):
            # No token sees the padding on its right, and attention is quicker without a mask.
            hidden = decoder(batch["input_ids"], output_hidden_states=True, use_cache=False).hidden_states[layer]
            for row, states in zip(rows, hidden.float(), strict=True):
                scores[row] = probe.decision_function(states[: len(sequences[row])])
        return [scores[row] for row in range(len(sequences))]

    @torch.inference_mode()
    def _plain_answers(self, rows: list[dict]) -> np.ndarray:
        """A pass for each distinct cut of a reply. On a CPU a batch would only add padding."""
        model, prompter, found = load(self.model, self.dtype), Prompter(find_checkpoint(self.model).tokenizer), []
        for row in rows:
            cuts, by_cut = baseline.tenths(row["token_ids"]), {}
            for index in set(cuts):
                tokens = row["token_ids"][:index]
                cue, choices = answer_cue(prompter, row["prompt"], prompter.decode(tokens), row["n_options"])
                ids = torch.tensor([row["prompt_ids"] + tokens + cue])
                by_cut[index] = model(ids, logits_to_keep=1, use_cache=False).logits[0, -1, choices].float().softmax(0)
            found += [by_cut[index] for index in cuts]
        return torch.cat(found).numpy()


@click.command()
@click.option("--size", default="135M", show_default=True)
@click.option("--dtype", type=click.Choice(list(TOLERANCES)), default=default_dtype("cpu"), show_default=True)
@click.option("--questions", default=4, show_default=True, help="Of the hinted study. Each gives 13 replies.")
@click.option("--max-new-tokens", default=96, show_default=True)
@click.option("--unhinted", default=32, show_default=True, help="Long questions, which share only their template.")
@click.option("--answers", default=3, show_default=True, help="Replies whose answers are traced.")
@click.option("--batch-size", default=4, show_default=True, help="The padded pass's. Small batches pad least.")
def main(
    size: str, dtype: str, questions: int, max_new_tokens: int, unhinted: int, answers: int, batch_size: int
) -> None:
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    name = smollm(size)
    middle = find_checkpoint(name).config.num_hidden_layers // 2
    with tempfile.TemporaryDirectory() as folder:
        add = partial(ingest, folder, model=name, dtype=dtype, device="cpu", layers=middle, positions=1)
        add(texts=ROOT / "recipes/data/statements.csv")
        contest = Contest(lakectl.open_lake(folder), name, dtype, batch_size)
        [probe_id] = contest.lake.fit_probes(targets="is_true", methods="linear", positions=1)["probe_id"]
        print(f"{name} in {dtype}, with a linear probe at layer {middle}", flush=True)
        [study] = add(datasets=dataset_source("arc"), questions=questions, max_new_tokens=max_new_tokens)
        contest.scores(probe_id, f"run = '{study}'", "A hinted study")
        if unhinted:
            [run] = add(datasets=dataset_source("law"), questions=unhinted, max_new_tokens=1, hint_types="placebo")
            contest.scores(probe_id, f"run = '{run}' AND hint_type = 'none'", "No shared question")
        if answers:
            first = f"SELECT response_id FROM responses WHERE run = '{study}' ORDER BY question_index, hint_index"
            contest.answers(f"response_id IN ({first} LIMIT {answers})")


if __name__ == "__main__":
    main()
