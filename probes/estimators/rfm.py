"""The Recursive Feature Machine of arXiv:2603.17199, section 5.2, as scikit-learn classifiers."""

from collections import deque
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch

from .base import Probe
from .device import Device, full_precision, resolve_device
from .errors import FitError
from .inputs import check_count, check_learnable, check_positive, read_rows
from .machine import Machine
from .recipes import MAX_RANK, RECIPES, Recipe, Setting, find_recipe
from .trainer import Trainer
from .tuning import Search, TunedProbe


class MachineProbe(Probe):
    """After `fit`, `machine_` holds the arrays."""

    device: Device
    machine_: Machine

    def _scores(self, states: np.ndarray) -> np.ndarray:
        return self.machine_.scores(states, resolve_device(self.device))

    def _directions(self) -> list[np.ndarray]:
        return self.machine_.directions(resolve_device(self.device))


class RFMClassifier(MachineProbe):
    """One setting of RFM: ridge regression on 0/1 labels with the kernel exp(-|x - x'|_M / bandwidth).

    M starts as the identity. Each of `iterations` updates replaces it by the predictor's average gradient
    outer product, divided by its largest entry; `center_gradients` first subtracts the mean gradient.
    Each class against the rest learns its own M, of which the top `max_rank` directions are kept (None
    keeps all).

    `scale_free` departs from the paper: features are standardised, labels are centred, and `bandwidth`
    is a multiple of the median distance under the current M.

    Raises FitError if the kernel vanishes or cannot be solved.
    """

    def __init__(
        self,
        bandwidth: float = 10.0,
        ridge: float = 1e-3,
        iterations: int = 10,
        center_gradients: bool = False,
        device: Device = None,
        *,
        scale_free: bool = False,
        max_rank: int | None = MAX_RANK,
    ) -> None:
        self.bandwidth = bandwidth
        self.ridge = ridge
        self.iterations = iterations
        self.center_gradients = center_gradients
        self.device = device
        self.scale_free = scale_free
        self.max_rank = max_rank

    def fit(self, X: Any, y: Any) -> Self:
        """Fit on all of X (rows, features), and keep the last iteration."""
        check_positive("bandwidth", self.bandwidth)
        check_positive("ridge", self.ridge)
        check_count("iterations", self.iterations, least=0)
        if self.max_rank is not None:
            check_count("max_rank", self.max_rank, least=1)
        train = read_rows(self, X, y, reset=True)
        check_learnable(train)

        classes, device = np.unique(train.labels), resolve_device(self.device)
        setting = Setting(float(self.bandwidth), float(self.ridge), self.center_gradients)
        with full_precision(device):
            trainer = Trainer(
                train.states,
                train.targets(classes),
                held_out=train.states[:0],
                scale_free=self.scale_free,
                max_rank=self.max_rank,
                device=device,
            )
            (last,) = deque(trainer.iterate(setting, self.iterations), maxlen=1)
        self.classes_, self.machine_ = classes, trainer.export(last)
        return self


class RFMClassifierCV(MachineProbe, TunedProbe):
    """RFM with the setting and the iteration that have the best validation AUC.

    `recipe` is "default", which does not depend on the scale of the states, or "paper", the 18 settings
    of appendix B.1. A setting that fails is passed over; FitError is raised if all do.
    `RFMClassifier(**best_params_)` repeats the fit that was kept. `random_state` seeds the hold-out.
    """

    def __init__(self, recipe: str = "default", device: Device = None, random_state: Any = 0) -> None:
        self.recipe = recipe
        self.device = device
        self.random_state = random_state

    def _tune(self, states: np.ndarray, targets: np.ndarray, held_out: np.ndarray, search: Search) -> None:
        recipe, device = find_recipe(RECIPES, self.recipe), resolve_device(self.device)
        with full_precision(device):
            trainer = Trainer(
                states, targets, held_out, scale_free=recipe.scale_free, max_rank=MAX_RANK, device=device
            )
            for setting in recipe.settings:
                if search.is_settled():
                    break
                try:
                    _offer_iterations(trainer, recipe, setting, search)
                except FitError as error:
                    search.fail(error)
        self.machine_ = trainer.export(search.best().model)


def _offer_iterations(trainer: Trainer, recipe: Recipe, setting: Setting, search: Search) -> None:
    aucs = []
    for iteration, solutions in enumerate(trainer.iterate(setting, recipe.iterations)):
        params = asdict(setting) | {"iterations": iteration, "scale_free": recipe.scale_free}
        scores = torch.stack([solution.validation_scores for solution in solutions], dim=1)  # (v, columns)
        aucs.append(search.offer(params, solutions, scores.numpy(force=True)))
        if search.is_settled() or recipe.should_stop(aucs):
            return
