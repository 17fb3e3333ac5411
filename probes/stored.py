"""A probe as the lake keeps it: the estimator, where it reads, and what is done to the states first."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import duckdb
import numpy as np
import xarray as xr

from ..errors import LakectlError
from ..lake.arrays.final_norm import FinalNorm, read_final_norm
from ..lake.catalog.probe_records import Saved, read_probe
from ..lake.catalog.task_names import POOLED, REGRESSION, REST
from ..lake.points import RESIDUAL, SITES
from ..lake.runs import RunSpec
from ..lake.storage.commits import Commits
from .estimators import FitError, export_probe, import_probe
from .estimators.inputs import from_torch
from .reply_tokens import rows_of_tokens
from .sweep.fit import Input, Scorer
from .sweep.plan import Place


@dataclass(frozen=True)
class Features:
    """From a place's raw states to an estimator's input."""

    place: Place
    norm: FinalNorm | None = None  # applied to `normed_layer`
    normed_layer: int | None = None

    @classmethod
    def for_recipe(cls, store: Commits, spec: RunSpec, place: Place, recipe: str) -> Features:
        """The paper's authors read the last layer after the final norm."""
        if recipe != "paper" or place.site != RESIDUAL or spec.n_layers not in place.layers:
            return cls(place)
        if not (norm := read_final_norm(store, spec.run)):
            raise FitError(f"The run {spec.run} has no final norm to apply. Use --recipe default.")
        return cls(place, norm, spec.n_layers)

    def __call__(self, states: Any) -> Any:
        """(row, layer, point, feature) -> (row, feature). A probe over tokens takes them as they are."""
        if self.place.is_span:
            return states
        if self.norm and self.normed_layer is not None:
            states, index = states.copy(), self.place.layers.index(self.normed_layer)
            states[:, index] = self.norm(states[:, index])
        return states.mean(axis=(1, 2)) if self.place.combine == "mean" else states.reshape(len(states), -1)


@dataclass(frozen=True, repr=False)
class StoredProbe:
    """Scores states as `lake.select(..., layer=probe.layers, position=probe.positions, site=probe.site)` gives them.

    A probe over tokens scores each reply in `lake.tokens(..., layer=probe.layers[0])`, in their order.
    """

    probe_id: str
    task: str
    run: str
    model: str
    revision: str
    n_features: int
    features: Features
    scorer: Scorer

    def __repr__(self) -> str:
        place = f"layers {self.layers}, positions {self.positions}"
        if self.site != RESIDUAL:
            place = f"site {self.site}, {place}" if self.head is None else f"head {self.head}, {place}"
        return f"<StoredProbe {self.probe_id}: {self.task} on {self.model}, {place}>"

    @property
    def site(self) -> str:
        return self.features.place.site

    @property
    def head(self) -> int | None:
        return self.features.place.head

    @property
    def layers(self) -> list[int]:
        return list(self.features.place.layers)

    @property
    def positions(self) -> list[float | str]:
        return list(self.features.place.points)

    @property
    def threshold(self) -> float | None:
        """Chosen on validation rows for the best balanced accuracy. None unless there are two classes."""
        return self.scorer.threshold

    @property
    def estimator(self) -> Any:
        return self.scorer.estimator

    @property
    def classes_(self) -> np.ndarray:
        return self.estimator.classes_

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores that the lake stores. For a numeric target they are the predictions."""
        if self.task.startswith(REGRESSION):
            return self.predict(X)
        return self.estimator.decision_function(self._input(X))

    def predict(self, X: Any) -> np.ndarray:
        """With two classes, 1 for the positive one by the threshold and else 0. Otherwise the class or the number."""
        return self.scorer(self._input(X)).predictions

    def token_scores(self, states: Any) -> np.ndarray:
        """A score for each token of one reply, as `trace` stores them. `states` are (token, [layer,] feature).

        A probe over tokens takes those of its span, and scores each from the tokens up to it.
        """
        states = np.asarray(from_torch(states), np.float32)
        if self.features.place.is_span:
            return self.estimator.token_scores(states.reshape(len(states), self.n_features))
        features = self.features(states.reshape(len(states), len(self.layers), 1, self.n_features))
        return self.scorer(features).values[:, -1]

    def directions(self, count: int = 1) -> np.ndarray:
        """The leading unit directions in the estimator's input, as the estimator's `directions` gives them."""
        return self.estimator.directions(count)

    def check_reads_residual(self, user: str) -> None:
        """`user` is what needs that, such as "A gate"."""
        if self.site != RESIDUAL:
            raise LakectlError(
                f"{user} works on the residual stream, and the probe {self.probe_id} reads the site `{self.site}`. "
                "Take one that was fitted without --site."
            )

    def _input(self, X: Any) -> Input:
        if self.features.place.is_span:
            return rows_of_tokens(X, self.features.place)
        if isinstance(X, xr.DataArray):
            if X.name in SITES and X.name != self.site:
                raise LakectlError(
                    f"The states are from the site {X.name}, and the probe reads {self.site}. Select them with "
                    f"site={self.site!r}, or pass the states' `.values` to score them all the same."
                )
            axes: dict[str, list] = {"layer": self.layers, "position": self.positions}
            if self.head is not None:
                X, axes["head"] = X.sel(head=[self.head]) if "head" in X.dims else X, [self.head]
            for name, own in axes.items():
                if name in X.coords and (found := np.atleast_1d(X[name].values).tolist()) != own:
                    raise LakectlError(
                        f"The states are from {name} {found}, and the probe reads {own}. Select those, "
                        "or pass the states' `.values` to score them all the same."
                    )
            X = X.transpose(..., *(name for name in ("layer", "position", "head", "feature") if name in X.dims))
        states = np.asarray(from_torch(X), np.float32)
        shape = (len(self.layers), len(self.positions), self.n_features)
        if states.ndim < 2 or np.prod(states.shape[1:]) != np.prod(shape):
            raise LakectlError(
                f"The states have the shape {states.shape}, and the probe reads (layer, position, feature) = {shape} "
                f"for each reply. Select them with layer={self.layers}, position={self.positions}."
            )
        return self.features(states.reshape(-1, *shape))


def describe_probe(spec: RunSpec, task: str, features: Features, scorer: Scorer) -> Saved:
    estimator, arrays = export_probe(scorer.estimator)
    description = {
        "task": task,
        **{name: getattr(spec, name) for name in ("run", "model", "revision")},
        "n_features": features.place.width(spec),
        **asdict(features.place),
        "normed_layer": features.normed_layer,
        "threshold": scorer.threshold,
        "estimator": estimator,
    }
    return description, arrays


def default_probe(connection: duckdb.DuckDBPyConnection) -> str:
    """For live use: the best probe at position 0 of those that were fitted on the widest rows.

    Validation AUCs on different rows cannot be compared, so the rows are chosen first, by the request alone.
    """
    query = """
        SELECT run, probe_id FROM probes
        WHERE task = ? AND site = 'residual' AND position = 0 AND error IS NULL AND NOT stale
          AND run IN (SELECT run FROM runs WHERE parent IS NULL)
        QUALIFY row_number() OVER (
            PARTITION BY run
            ORDER BY hint_type != ?, selection IS NOT NULL, balanced, n_train DESC, hint_type, selection, with_mentions,
                     validation_auc DESC, validation_correlation DESC, probe_id
        ) = 1
        ORDER BY run
    """
    best = connection.execute(query, [REST, POOLED]).fetchall()
    if len(best) == 1:
        return best[0][1]
    if best:
        choices = "".join(f"\n  --probe {probe_id}  for {run}" for run, probe_id in best)
        raise LakectlError(f"Several runs have a {REST} probe. Name the one to use:{choices}")
    fix = f"`lakectl probe --task {REST} --hint-type {POOLED}` fits one and prints its id."
    if own := connection.sql("SELECT DISTINCT target FROM probes WHERE target IS NOT NULL ORDER BY 1").fetchall():
        fix = f"`lakectl probe --target {own[0][0]}` prints the ids of the probes on that column."
    raise LakectlError(f"Name a probe with --probe: the lake has no current {REST} probe at position 0. {fix}")


def check_current(connection: duckdb.DuckDBPyConnection, probe_id: str) -> None:
    if connection.execute("SELECT stale FROM probes WHERE probe_id = ?", [probe_id]).fetchall()[0][0]:
        raise LakectlError(
            f"The probe {probe_id} is stale: its rows have changed, or an earlier lakectl fitted it. "
            "Run `lakectl probe` again, and take the new id."
        )


def load_probe(store: Commits, probe_id: str, device: str | None = None) -> StoredProbe:
    description, arrays = read_probe(store, probe_id)
    norm = None if description["normed_layer"] is None else read_final_norm(store, description["run"])
    return restore_probe(probe_id, description, arrays, norm, device)


def restore_probe(
    probe_id: str,
    description: dict[str, Any],
    arrays: dict[str, np.ndarray],
    norm: FinalNorm | None,
    device: str | None,
) -> StoredProbe:
    place = Place(tuple(description["layers"]), tuple(description["points"]), description["combine"])
    place = replace(place, site=description.get("site", RESIDUAL), head=description.get("head"))
    return StoredProbe(
        probe_id,
        **{name: description[name] for name in ("task", "run", "model", "revision", "n_features")},
        features=Features(place, norm, description["normed_layer"]),
        scorer=Scorer(import_probe(description["estimator"], arrays, device), description["threshold"]),
    )
