"""Linear probes: the ridge regression of arXiv:2603.17199, appendix B.1, and the difference of means."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import Tensor

from ...runtime.devices import Device, resolve_device
from .base import BOUNDARY, Probe
from .duplicates import Distinct, distinct_rows
from .inputs import row_blocks
from .precision import to_tensor
from .recipes import LINEAR_RECIPES, find_recipe
from .scaling import Scaling, class_means, moments
from .tuning import Search, TunedClassifier, TunedProbe, TunedRegressor

# Eigenvalues below this share of the largest are float64's rounding of zero.
NULL_EIGENVALUE = 1e-15


class AffineProbe(Probe):
    """After `fit`, the scores are `X @ coef_.T + intercept_`."""

    coef_: np.ndarray
    intercept_: np.ndarray

    def _scores(self, states: np.ndarray) -> np.ndarray:
        return affine_scores(states, self.coef_, self.intercept_)

    def _directions(self) -> list[np.ndarray]:
        return list(self.coef_[:, None])


class _Ridge(AffineProbe, TunedProbe):
    def __init__(self, recipe: str = "default", device: Device = None, random_state: Any = 0) -> None:
        self.recipe = recipe
        self.device = device
        self.random_state = random_state

    def _tune(self, states: np.ndarray, targets: np.ndarray, held_out: np.ndarray, search: Search) -> None:
        recipe = find_recipe(LINEAR_RECIPES, self.recipe)
        x, prevalence = to_tensor(states, gram_device(self.device)), targets.mean(axis=0)
        mean, gain = moments(x)
        scaling = Scaling(mean, gain if recipe.scale_free else np.ones_like(mean))
        ridges = np.multiply(recipe.ridges, len(states) if recipe.scale_free else 1).tolist()
        coefs = ridge_path(x, scaling, targets - prevalence, ridges, distinct_rows(states))  # (ridge, columns, d)
        intercepts = prevalence - np.einsum("rcd,d->rc", coefs, mean) - BOUNDARY
        scores = path_scores(held_out, coefs, intercepts, x.device)
        for ridge, coef, intercept, own in zip(recipe.ridges, coefs, intercepts, scores, strict=True):
            search.offer({"ridge": ridge}, (coef.copy(), intercept), own)
        self.coef_, self.intercept_ = search.best().model
        if is_classifier(self) and recipe.scale_free and targets.shape[1] == 1:
            # The AUC cannot see how far a large ridge shrinks the scores, which would all fall on the larger
            # class's side of 0. So their slope is fitted again.
            fitted = _products(x, self.coef_) - self.coef_ @ mean
            if spread := np.square(fitted).sum():
                self.coef_ = self.coef_ * (fitted * targets).sum() / spread
                self.intercept_ = prevalence - self.coef_ @ mean - BOUNDARY


class LinearRegressionProbe(TunedRegressor, _Ridge):
    """`LinearProbe` for a numeric target. It keeps the ridge with the least squared validation error."""


class LinearProbe(TunedClassifier, _Ridge):
    """Ridge regression on 0/1 labels with an unpenalised intercept, tuned by validation AUC.

    The "paper" recipe minimises |y - Xw - b|^2 + ridge |w|^2 on the states as given. The "default" one
    standardises the features and takes the mean of the squared errors, so its ridges suit any states.
    """


class MeanDifferenceProbe(TunedClassifier, AffineProbe):
    """Projects on the mean of a class less the mean of the rest, which score +0.5 and -0.5.

    It has no setting: the validation rows only give `best_score_`.
    """

    def __init__(self, random_state: Any = 0) -> None:
        self.random_state = random_state

    def _tune(self, states: np.ndarray, targets: np.ndarray, held_out: np.ndarray, search: Search) -> None:
        inside, outside = class_means(states, targets)
        squared = np.square(inside - outside).sum(axis=1, keepdims=True)
        self.coef_ = (inside - outside) / np.where(squared > 0, squared, 1)
        self.intercept_ = -(self.coef_ * (inside + outside)).sum(axis=1) / 2
        search.offer({}, None, self._scores(held_out))


def gram_device(device: Device) -> torch.device:
    """A Gram matrix squares the ratio of huge to ordinary coordinates, which float32 cannot hold.

    So it is made in float64, and an accelerator that may lack float64 leaves the work to the CPU.
    """
    found = resolve_device(device, float64=True)
    return found if found.type == "cuda" else torch.device("cpu")


def ridge_path(
    states: Tensor, scaling: Scaling, y: np.ndarray, ridges: Sequence[float], distinct: Distinct
) -> np.ndarray:
    """Weights (ridge, columns, d) on the raw states, from one eigendecomposition. y is centred.

    A state that repeats, as a question's unhinted one does, enters once with its count as its weight.
    """
    first, place, counts = distinct
    roots = np.sqrt(counts)[:, None]
    sums = np.column_stack([np.bincount(place, column) for column in y.T])
    rows, weights, targets = (to_tensor(part, states.device) for part in (first, roots, sums / roots))

    def weighted(block: slice) -> Tensor:
        return scaling.apply_exactly(states[rows[block]]).mul_(weights[block])

    n, d = len(rows), states.shape[1]
    if primal := n > d:
        gram, right = targets.new_zeros(d, d), targets.new_zeros(d, y.shape[1])
        for block in row_blocks(n):
            x = weighted(block)
            gram.addmm_(x.T, x)
            right.addmm_(x.T, targets[block])
    else:
        x = weighted(slice(None))
        gram, right = x @ x.T, targets
    values, vectors = spectrum(gram)
    shifted = values + values.new_tensor(ridges)[:, None, None]
    solutions = (right.T @ vectors / shifted) @ vectors.T  # (ridge, columns, m)
    return (solutions if primal else solutions @ x).numpy(force=True) * scaling.gain


def path_scores(states: np.ndarray, coefs: np.ndarray, intercepts: np.ndarray, device: torch.device) -> np.ndarray:
    """(ridge, rows, columns) for `coefs` (ridge, columns, d) and `intercepts` (ridge, columns), in one product."""
    rows, place, _ = distinct_rows(states)
    products = _products(to_tensor(states, device), coefs.reshape(-1, states.shape[1]))
    # BLAS may round two identical states differently, and they must tie.
    return (products[rows[place]].reshape(-1, *intercepts.shape) + intercepts).swapaxes(0, 1)


def _products(states: Tensor, coefs: np.ndarray) -> np.ndarray:
    weights = to_tensor(coefs, states.device).T
    return torch.cat([states[rows].double() @ weights for rows in row_blocks(len(states))]).numpy(force=True)


def spectrum(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues (m,) of a Gram matrix, and its eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(gram)
    # Duplicate rows leave null directions, whose rounding error a small ridge would magnify.
    kept = values > NULL_EIGENVALUE * values[-1]
    return values[kept], vectors[:, kept]


def affine_scores(states: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    # Unlike BLAS, einsum rounds every row alike, so identical states tie exactly.
    return np.einsum("nd,cd->nc", states, coef) + intercept
