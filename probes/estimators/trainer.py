"""The RFM iteration of arXiv:2603.17199, section 5.2: solve, take gradients, update M."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .base import BOUNDARY
from .device import to_tensor
from .kernel import check_reach, laplace_kernel, median_distance, pairwise_distances, solve_ridge
from .machine import Machine, Predictor, kernel_scores
from .metric import Gradients, Metric, gradient_weights, predictor_gradients
from .recipes import Setting
from .scaling import Scaling, class_means


@dataclass(frozen=True)
class Solution:
    """One iteration's predictor for one column of the targets, still on the device."""

    metric: Metric
    alpha: Tensor  # (n,)
    bandwidth: float
    intercept: float
    validation_scores: Tensor  # (v,)
    gradients: Gradients


class Trainer:
    """Fits any number of settings to one set of rows, and does only once the work that they share."""

    def __init__(
        self,
        states: np.ndarray,
        targets: np.ndarray,
        held_out: np.ndarray,
        *,
        scale_free: bool,
        max_rank: int | None,
        device: torch.device,
    ) -> None:
        """Takes states (n, d), their targets (n, columns) and validation states (v, d); v may be 0."""
        self.scale_free, self.max_rank = scale_free, max_rank
        self.states, self.contrasts = states, np.subtract(*class_means(states, targets)).astype(np.float32)
        self.scaling = Scaling.fit(states, standardize=scale_free)
        # The paper has no intercept; without one a large ridge would shrink towards 0, not the prevalence.
        self.offsets = targets.mean(axis=0) if scale_free else np.zeros(targets.shape[1])
        self.targets = to_tensor((targets - self.offsets).astype(np.float32), device)
        self.identity = Metric(to_tensor(self.scaling.apply(np.concatenate([states, held_out])), device))
        self.first_distances = self._distances(self.identity)
        self.first_solutions: dict[tuple[float, float], list[Solution]] = {}

    def iterate(self, setting: Setting, iterations: int) -> Iterator[list[Solution]]:
        """Yield a solution per column for M = I, and again after each update of M."""
        solutions = self._first(setting)
        yield solutions
        for _ in range(iterations):
            metrics = [solution.gradients.next_metric(setting.center_gradients) for solution in solutions]
            solutions = [
                self._solve(metric, self._distances(metric), [column], setting)[0]
                for column, metric in enumerate(metrics)
            ]
            yield solutions

    def export(self, solutions: list[Solution]) -> Machine:
        predictors = []
        for column, solution in enumerate(solutions):
            factor = solution.metric.factor()
            predictors.append(
                Predictor(
                    column,
                    None if factor is None else factor.numpy(force=True),
                    None
                    if factor is None
                    else solution.metric.points()[: len(self.targets)].numpy(force=True),
                    solution.alpha.numpy(force=True),
                    solution.bandwidth,
                    solution.intercept,
                )
            )
        states = self.states.copy() if any(each.factor is None for each in predictors) else None
        return Machine(self.scaling, states, tuple(predictors), self.contrasts)

    def _first(self, setting: Setting) -> list[Solution]:
        """While M = I the classes share a kernel, and centring the gradients has changed nothing yet."""
        key = setting.bandwidth, setting.ridge
        if key not in self.first_solutions:
            columns = list(range(self.targets.shape[1]))
            # Settings that share a key are neighbours in a grid, so only the latest is kept.
            self.first_solutions = {key: self._solve(self.identity, self.first_distances, columns, setting)}
        return self.first_solutions[key]

    def _distances(self, metric: Metric) -> Tensor:
        points = metric.points()
        return pairwise_distances(points, points[: len(self.targets)])  # (n + v, n)

    def _solve(
        self, metric: Metric, distances: Tensor, columns: list[int], setting: Setting
    ) -> list[Solution]:
        n = len(self.targets)
        bandwidth = setting.bandwidth * (median_distance(distances[:n]) if self.scale_free else 1)
        # Training rows of one question may reach each other while no new row does, so ask validation rows.
        check_reach(distances[n:] if len(distances) > n else distances, bandwidth)
        kernel = laplace_kernel(distances, bandwidth)  # (n + v, n)
        alphas = solve_ridge(kernel[:n], self.targets[:, columns], setting.ridge)  # (n, columns)
        weights = gradient_weights(kernel[:n], distances[:n], metric.points()[:n])  # (n, n)
        solutions = []
        for column, alpha in zip(columns, alphas.T.contiguous(), strict=True):
            intercept = float(self.offsets[column]) - BOUNDARY
            scores = kernel_scores(kernel[n:], alpha, intercept)  # (v,)
            gradients = predictor_gradients(metric, weights, alpha, self.max_rank)
            solutions.append(Solution(metric, alpha, bandwidth, intercept, scores, gradients))
        return solutions
