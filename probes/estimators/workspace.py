"""The matrices of rows by rows that an RFM works in, and one iteration of several fits side by side."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...runtime.devices import free_cuda_memory
from .errors import FitError
from .iterative import solve_together
from .kernel import check_reach, coincident_distance, median_distance, nearest_distance
from .machine import kernel_scores
from .metric import Gradients, Metric, predictor_gradients
from .passes import Passes, passes_for
from .recipes import Setting
from .solvers import solve_ridge

# From this many rows on, conjugate gradients are quicker than a factorisation.
ITERATIVE_ROWS = 1500
# The fits that run side by side on a GPU take at most this share of its free memory.
MEMORY_SHARE = 0.4


@dataclass(frozen=True)
class Problem:
    """One kernel, and the columns of the targets to fit with it."""

    setting: Setting
    metric: Metric
    columns: slice
    guess: Tensor | None = None  # (columns, m): the alphas of the iteration before


@dataclass(frozen=True)
class Solution:
    """One iteration's predictor for one column of the targets. It is still on the device."""

    metric: Metric
    alpha: Tensor  # (m,)
    bandwidth: float
    intercept: float
    validation_scores: Tensor  # (v,)
    gradients: Gradients | None  # None in the last iteration


Outcome = list[Solution] | FitError


class Workspace:
    """Every fit works in the same matrices, which bounds the memory and saves page faults.

    Points keep one order: m centres, the rest of the n distinct training rows, v validation rows.
    """

    def __init__(
        self,
        identity: Metric,
        m: int,
        means: Tensor,
        counts: Tensor,
        intercepts: list[float],
        *,
        scale_free: bool,
        max_rank: int | None,
        n_fits: int,
    ) -> None:
        """`means` (columns, n) are the targets, and each stands for `counts` (n,) rows."""
        self.identity, self.means, self.counts, self.intercepts = identity, means, counts, intercepts
        self.scale_free, self.max_rank = scale_free, max_rank
        self.n, self.m, points = len(counts), m, identity.points()
        self.iterative = self.n == m >= ITERATIVE_ROWS
        # A small fit would not repay the seconds that numba or Triton takes to compile.
        self.passes = passes_for(points.device) if m >= ITERATIVE_ROWS else Passes()
        self.first_distances = self.passes.distances(points, m, points.new_empty(len(points), m))
        self.scratch = points.new_empty(m, m)
        self.n_slots = min(n_fits, count_slots(points.device, self.first_distances.nbytes + self.scratch.nbytes))
        self.kernels, self.weights = (points.new_empty(self.n_slots, rows, m) for rows in (len(points), m))

    def solve(self, problems: list[Problem], last: bool) -> list[Outcome]:
        """The problems must have equally many columns. The `last` iteration needs no gradients."""
        batches = (problems[start : start + self.n_slots] for start in range(0, len(problems), self.n_slots))
        return [outcome for batch in batches for outcome in self._solve_batch(batch, last)]

    def _solve_batch(self, problems: list[Problem], last: bool) -> list[Outcome]:
        """Each stage queues its work for all the problems before it waits for the device."""
        outcomes: dict[int, Outcome] = {}
        distances = [self._distances(problem.metric, slot) for slot, problem in enumerate(problems)]
        measures = torch.stack([self._measure(p.metric, own) for p, own in zip(problems, distances, strict=True)])
        live: list[tuple[int, float]] = []  # for each slot, its problem and its bandwidth
        for index, (unit, nearest, floor) in enumerate(measures.tolist()):
            bandwidth, slot = problems[index].setting.bandwidth * unit, len(live)
            try:
                check_reach(nearest, bandwidth)
            except FitError as error:
                outcomes[index] = error.with_traceback(None)  # which would keep these matrices alive
                continue
            self.passes.kernel_and_weights(distances[index], bandwidth, floor, self.kernels[slot], self.weights[slot])
            live.append((index, bandwidth))

        for slot, alphas in enumerate(self._alphas([problems[index] for index, _ in live])):
            index, bandwidth = live[slot]
            if isinstance(alphas, FitError):
                outcomes[index] = alphas
            else:
                outcomes[index] = self._solutions(slot, problems[index], alphas, bandwidth, last)
        return [outcomes[index] for index in range(len(problems))]

    def _solutions(self, slot: int, problem: Problem, alphas: Tensor, bandwidth: float, last: bool) -> list[Solution]:
        solutions = []
        for alpha, intercept in zip(alphas, self.intercepts[problem.columns], strict=True):
            scores = kernel_scores(self.kernels[slot, self.n :], alpha, intercept)  # (v,)
            gradients = None if last else predictor_gradients(problem.metric, self.weights[slot], alpha, self.max_rank)
            solutions.append(Solution(problem.metric, alpha, bandwidth, intercept, scores, gradients))
        return solutions

    def _distances(self, metric: Metric, slot: int) -> Tensor:
        if metric is self.identity:
            return self.first_distances
        return self.passes.distances(metric.points(), self.m, self.kernels[slot])  # (n + v, m)

    def _measure(self, metric: Metric, distances: Tensor) -> Tensor:
        """The unit of the bandwidth, a typical row's nearest neighbour, and the distance at which points coincide."""
        unit = median_distance(distances[: self.m]) if self.scale_free else distances.new_ones(())
        # Training rows of one question may reach each other while no new row does, so ask validation rows.
        nearest = nearest_distance(distances[self.n :] if len(distances) > self.n else distances)
        return torch.stack([unit, nearest, coincident_distance(metric.points()[: self.m])])

    def _alphas(self, problems: list[Problem]) -> list[Tensor | FitError]:
        """(columns, m) for each of the first slots. What conjugate gradients leave unsolved is factorised."""
        alphas: list[Tensor | None] = [None] * len(problems)
        if self.iterative and problems:
            shifts = torch.stack([problem.setting.ridge / self.counts for problem in problems])[:, None]
            targets = torch.stack([self.means[problem.columns] for problem in problems])
            guesses = [problem.guess for problem in problems if problem.guess is not None]
            kernels = self.kernels[: len(problems), : self.n]
            alphas = solve_together(kernels, shifts, targets, torch.stack(guesses) if guesses else None, self.passes)
        return [self._factorise(slot, problems[slot]) if own is None else own for slot, own in enumerate(alphas)]

    def _factorise(self, slot: int, problem: Problem) -> Tensor | FitError:
        kernel, targets = self.kernels[slot, : self.n], self.means[problem.columns].T
        try:
            return solve_ridge(kernel, targets, self.counts, problem.setting.ridge, self.scratch).T.contiguous()
        except FitError as error:
            return error.with_traceback(None)


def count_slots(device: torch.device, slot_bytes: int) -> int:
    """How many fits to run side by side. A CPU gains nothing from more than one."""
    return max(1, int(MEMORY_SHARE * free_cuda_memory(device) / slot_bytes)) if device.type == "cuda" else 1
