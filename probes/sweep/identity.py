"""What a cell comes to on the lake as it is now: its rows, its ids, and why it cannot run, if it cannot."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ...errors import LakectlError
from ...lake.catalog.task_names import POOLED
from ...lake.points import RESIDUAL
from ...lake.runs import RunSpec, digest
from .plan import Cell, Extract
from .row_source import RowSource
from .rows import SPLITS, Population, TaskRows
from .tasks import LIVE


@dataclass(frozen=True)
class PlannedTest:
    result_id: str
    extract: Extract
    transfer: bool
    rows: TaskRows
    rows_version: str
    problem: str | None
    # For a cross-validation in which each fold chose its own layer: the layers on offer, and each fold's choice.
    layer_choices: tuple[int, ...] | None = None
    fold_layers: tuple[int, ...] | None = None
    fold_heads: tuple[int, ...] | None = None


@dataclass(frozen=True)
class PlannedProbe:
    cell: Cell
    spec: RunSpec
    cell_id: str  # the same for every fit of one request
    probe_id: str
    rows: TaskRows
    rows_version: str
    problem: str | None
    tests: list[PlannedTest]
    # A probe that can serve as a gate also scores the run's held-out replies of every other kind.
    gate_rows: pd.DataFrame | None
    gate_version: str | None


def plan_probe(cell: Cell, specs: Mapping[str, RunSpec], source: RowSource) -> PlannedProbe:
    """The rows and their version are in the ids, so what is stale is fitted again and the rest is skipped."""
    population, place = cell.extract.population, cell.extract.place
    spec, version = specs[population.run], source.rows_version(population)
    rows = source.rows(population, place.anchors_in(spec))
    problem = _problem(cell.extract, spec, rows, *SPLITS)
    cell_id = digest(_request(cell.extract), cell.method, cell.recipe)
    probe_id = digest(cell_id, rows.training_fingerprint, version, problem)

    gate_rows, gate_version = None, None
    if population.task.binary and cell.can_be_live and not problem:
        live_task = population.task if population.task.target else LIVE
        everything = Population(spec.run, live_task, POOLED, None, balance=False, include_mentions=True)
        gate_rows = source.gate_rows(source.rows(everything, place.anchors), rows if rows.n_folds else None)
        gate_version = source.rows_version(everything)

    own_id = digest(probe_id, rows.test_fingerprint, gate_version)
    tests = [PlannedTest(own_id, cell.extract, False, rows.tested, version, problem)]
    if not problem:
        tests += [_transfer(probe_id, population, rows, other, specs, source) for other in cell.transfers]
    return PlannedProbe(cell, spec, cell_id, probe_id, rows, version, problem, tests, gate_rows, gate_version)


def _transfer(
    probe_id: str,
    own: Population,
    fitted_on: TaskRows,
    extract: Extract,
    specs: Mapping[str, RunSpec],
    source: RowSource,
) -> PlannedTest:
    """Another run or selection is tested whole. Another hint type or position has the probe's own test groups."""
    other, spec = extract.population, specs[extract.population.run]
    whole = (other.run, other.where) != (own.run, own.where)
    rows = source.rows(other, extract.place.anchors_in(spec)).unseen_by(fitted_on, whole)
    version, problem = source.rows_version(extract.population), _problem(extract, spec, rows, "test")
    result_id = digest(probe_id, _request(extract), rows.test_fingerprint, version, problem)
    return PlannedTest(result_id, extract, True, rows, version, problem)


def _problem(extract: Extract, spec: RunSpec, rows: TaskRows, *splits: str) -> str | None:
    try:
        extract.place.stored_in(spec)
        rows.check(*splits)
    except LakectlError as error:
        return str(error)
    return None


def _request(extract: Extract) -> list[Any]:
    population, place = extract.population, extract.place
    choices = (population.hint_type, population.where, population.balance, population.include_mentions)
    read: list[Any] = [place.layers, place.points, place.combine]
    if place.site != RESIDUAL:  # a probe of the residual keeps the id that it had before there were sites
        read += [place.site, place.head]
    return [population.run, population.task.name, *choices, population.folds, *read]
