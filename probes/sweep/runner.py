"""Fitting planned probes, testing them against their controls, and storing each as it finishes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ...lake.catalog.probe_records import commit_probe, commit_result, probe_failure
from ...lake.storage.commits import Commits
from ..estimators import FitError
from ..stored import Features, StoredProbe, describe_probe, load_probe
from .controls import ProbeControls
from .fit import Input, Method
from .identity import PlannedProbe, PlannedTest
from .records import probe_row, result_row, score_rows, validation_columns
from .shared_controls import SharedControls
from .slices import AnySlice, SliceReader
from .trial import Trial, cross_validate, fit_scorer


@dataclass(frozen=True)
class _FeatureReader:
    states: AnySlice
    features: Features

    def __call__(self, rows: np.ndarray) -> Input:
        return self.features(self.states[rows])


@dataclass(frozen=True)
class ProbeRunner:
    store: Commits
    slices: SliceReader
    shared_controls: SharedControls
    device: str | None

    def expect(self, probe: PlannedProbe) -> None:
        """Tell the shared controls what `run` will ask of them."""
        for test in probe.tests:
            if test.problem:
                continue
            is_in_folds = probe.rows.n_folds and not test.transfer
            for rows, tested in (
                [(fold, fold) for fold in probe.rows.folds] if is_in_folds else [(probe.rows, test.rows)]
            ):
                self.shared_controls.expect(rows, test.extract.place.points, tested)

    def run(self, probe: PlannedProbe, own: AnySlice | None) -> None:
        """Store the probe and its results. `own` is its slice, which a probe with a problem may lack."""
        method = Method(probe.cell.method, probe.cell.recipe, self.device)
        own = own.at_head(probe.cell.extract.place.head) if own else None
        if not self.store.has("probe", probe.probe_id):
            self._fit(probe, method, own)
        failure = probe_failure(self.store, probe.probe_id)
        for test in probe.tests:
            if error := failure or test.problem:
                commit_result(self.store, result_row(probe, test) | {"error": error})
        if own is None or failure:
            return
        # The stored probe is the one that is scored, so that whoever loads it gets these very scores.
        stored = load_probe(self.store, probe.probe_id, self.device)
        read, controls = _FeatureReader(own, stored.features), None
        for test in probe.tests:
            if test.problem:
                continue
            if probe.rows.n_folds and not test.transfer:
                try:
                    trial = self._cross_validate(probe, method, read, test)
                except FitError as error:
                    commit_result(self.store, result_row(probe, test) | {"error": f"In one fold: {error}"})
                    continue
            else:
                controls = controls or ProbeControls(self.shared_controls, probe.rows, read, method)
                read_test = _FeatureReader(self.slices.for_test(probe, own, test), stored.features)
                trial = Trial.run(stored.scorer, controls, test.rows, test.extract.place.points, read_test)
            figures, compared = trial.judged()
            scored = [score_rows(probe, trial.test, trial.scores)]
            if not test.transfer and not test.layer_choices:
                scored += _held_out_scores(probe, stored, read)
                figures["gate_version"] = probe.gate_version
            commit_result(self.store, result_row(probe, test) | figures, compared, scored)

    def _fit(self, probe: PlannedProbe, method: Method, own: AnySlice | None) -> None:
        row = probe_row(probe)
        if own is None or probe.problem:
            commit_probe(self.store, row | {"error": probe.problem}, None)
            return
        try:
            features = Features.for_recipe(self.store, probe.spec, probe.cell.extract.place, method.recipe)
            scorer = fit_scorer(method, probe.rows, _FeatureReader(own, features))
        except FitError as error:
            commit_probe(self.store, row | {"error": str(error)}, None)
            return
        row |= validation_columns(scorer, probe.rows.splits["validation"]["label"].to_numpy())
        commit_probe(self.store, row, describe_probe(probe.spec, probe.rows.task.name, features, scorer))

    def _cross_validate(self, probe: PlannedProbe, method: Method, own: _FeatureReader, test: PlannedTest) -> Trial:
        def at(layer: int, head: int | None) -> _FeatureReader:
            place = replace(test.extract.place, layers=(layer,), head=head)
            states = self.slices.read((probe.spec.run, place), [probe.rows.columns("unhinted_row")])
            return _FeatureReader(states, Features.for_recipe(self.store, probe.spec, place, method.recipe))

        heads = test.fold_heads or [None] * len(probe.rows.folds)
        reads = map(at, test.fold_layers, heads, strict=True) if test.fold_layers else [own] * len(probe.rows.folds)
        return cross_validate(probe.rows, method, self.shared_controls, test.extract.place.points, reads)


def _held_out_scores(probe: PlannedProbe, stored: StoredProbe, read: _FeatureReader) -> list[pd.DataFrame]:
    """Those of the validation rows, on which `compare` weighs a probe with a monitor, and those for a gate."""
    # In a cross-validation the validation rows are test rows too, so nothing may be weighed on them.
    tables = [] if probe.rows.n_folds else [probe.rows.splits["validation"]]
    if probe.gate_rows is not None:
        tables.append(probe.gate_rows.assign(split="gate"))
    return [score_rows(probe, table, stored.scorer(read(table.index))) for table in tables]
