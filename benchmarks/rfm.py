"""Our RFM beside xrfm, with which the authors of arXiv:2603.17199 fit theirs, on real residuals."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from real_states import load_slice
from rfm_recipes import PROBES
from slices import Slice, measure
from xrfm_grid import AUC_TOLERANCE, live_settings, measure_xrfm

from lakectl.probes.estimators.recipes import RECIPES, Setting
from lakectl.probes.estimators.tuning import Search

TARGET = "motivated-vs-rest"
# Above this many rows, xrfm is timed on a sample of the settings.
IN_FULL = 1000


def measure_grid(settings: Sequence[Setting], data: Slice) -> tuple[float, float, int]:
    """The paper recipe's seconds and test AUC with these settings, and how many iterations they ran in all."""
    offer, iterations = Search.offer, itertools.count()

    def counted(*arguments: Any) -> float:
        next(iterations)
        return offer(*arguments)

    recipe = replace(RECIPES["paper"], settings=tuple(settings))
    with mock.patch.dict(RECIPES, paper=recipe), mock.patch.object(Search, "offer", counted):
        return *measure(PROBES["RFM paper"], data), next(iterations)


def compare(data: Slice, sample: int | None) -> dict[str, tuple[float, float]]:
    """Print one size's figures, and return for each recipe its ratio and its test AUC less xrfm's.

    With a `sample` of the settings, xrfm's time is scaled by the iterations that the whole grid runs, and its AUC
    on the whole grid is taken to be as far from ours as it is on the sample.
    """
    live = live_settings(data)
    timed = live if sample is None else [live[(2 * i + 1) * len(live) // (2 * sample)] for i in range(sample)]
    paper_seconds, paper_auc, iterations = measure_grid(RECIPES["paper"].settings, data)
    vanished = len(RECIPES["paper"].settings) - len(live)
    later = len(PROBES["RFM paper"].failures_) - vanished
    seconds, auc = measure_xrfm(timed, data)
    ours = {"RFM paper": (paper_seconds, paper_auc), "RFM default": measure(PROBES["RFM default"], data)}

    rows, features = data.states["train"].shape
    print(f"\n{rows:,} x {features:,}: {len(live)} settings on both sides, {vanished} dropped as vanished")
    print(f"  The paper recipe gave up {later} more at a later iteration.")
    result, gap = f"test AUC {auc:.3f}", paper_auc - auc
    if sample is not None:
        _, sample_auc, sample_iterations = measure_grid(timed, data)
        print(f"  On {sample} of the settings, the test AUC is {auc:.3f} for xrfm and {sample_auc:.3f} for ours.")
        seconds *= iterations / sample_iterations
        result, gap = f"scaled from {sample_iterations} of {iterations} iterations", sample_auc - auc
    print(f"  {'xrfm':12}{seconds:9.2f} s{'':11}{result}")
    for name, (own_seconds, own_auc) in ours.items():
        print(f"  {name:12}{own_seconds:9.2f} s{seconds / own_seconds:7.1f}x   test AUC {own_auc:.3f}", flush=True)
    if not abs(gap) <= AUC_TOLERANCE:
        sys.exit(f"The paper recipe's test AUC is not within {AUC_TOLERANCE} of xrfm's.")
    return {name: (seconds / own_seconds, own_auc - paper_auc + gap) for name, (own_seconds, own_auc) in ours.items()}


def warm_up(data: Slice) -> None:
    small = Slice(*({split: rows[:300] for split, rows in part.items()} for part in (data.states, data.labels)))
    measure_xrfm(RECIPES["paper"].settings[-1:], small)
    measure(PROBES["RFM default"], small)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 2500], help="training rows")
    parser.add_argument("--model", default="135M", help="the size of SmolLM2")
    parser.add_argument("--depth", type=float, choices=[0.25, 0.5, 0.75, 1], help="default: all four, side by side")
    parser.add_argument("--sample", type=int, help=f"time xrfm on this many settings (above {IN_FULL} rows: 2)")
    args = parser.parse_args()
    print(f"SmolLM2-{args.model} at depth {args.depth or 'all'}, {TARGET}; threads: {torch.get_num_threads()}")

    warm_up(load_slice(args.model, args.depth, TARGET, 300))
    for rows in args.rows:
        compare(load_slice(args.model, args.depth, TARGET, rows), args.sample or (2 if rows > IN_FULL else None))


if __name__ == "__main__":
    main()
