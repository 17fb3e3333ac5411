"""A sweep's cells: each is one probe to fit, with the test sets to score it on."""

import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ...errors import LakectlError
from ...lake.catalog.task_names import POOLED
from ...lake.points import HEADS, PROMPT_TOKENS, REPLY_TOKENS, RESIDUAL, SPANS, Point, PointLabel, absolute_layer
from ...lake.runs import RunSpec
from ...options.probing import ROLLING_MAX, TOKEN_METHODS, SweepOptions
from ...query.labels import find_layer, find_point, find_run
from ...query.tokens import find_token_layer
from .row_source import RowSource
from .rows import Population
from .tasks import TASKS, Task

logger = logging.getLogger(__name__)

_DEFAULT_METHODS = ("rfm", "linear")  # only these two can also fit a regression
_METHODS_FOR_A_HEAD = ("linear",)  # a model has up to thousands of heads


@dataclass(frozen=True)
class Place:
    """Where in the model and the reply a probe reads. Several layers or points need a way to `combine`."""

    layers: tuple[int, ...]
    points: tuple[PointLabel, ...]
    combine: str | None = None
    site: str = RESIDUAL
    head: int | None = None  # at the site `heads`, None reads them all

    @property
    def anchors(self) -> tuple[str, ...]:
        return tuple(anchor for label in self.points if (anchor := Point(label).anchor))

    @property
    def is_span(self) -> bool:
        """Whether it is many tokens' states, which only a probe over tokens can read."""
        return self.points[0] in SPANS

    def anchors_in(self, spec: RunSpec) -> tuple[str, ...]:
        if self.is_span:
            return self.anchors
        stored = spec.of_site(self.site).anchors if self.site in spec.sites else ()
        return tuple(anchor for anchor in self.anchors if anchor in stored)

    def width(self, spec: RunSpec) -> int:
        """The features of one of its states."""
        spec = spec.of_site(self.site)
        return spec.head_shape[1] if spec.head_shape and self.head is not None else spec.n_features

    @property
    def live_offset(self) -> int | None:
        """The reply's tokens that must exist before it can be read, if that is known while the reply is written."""
        return None if len(self.points) > 1 else Point(self.points[0]).offset

    def columns(self) -> dict[str, Any]:
        """Its columns in the catalog; NULL where it has several."""
        point = Point(self.points[0]) if len(self.points) == 1 else None
        return {
            "site": self.site,
            "head": self.head,
            "layer": self.layers[0] if len(self.layers) == 1 else None,
            "position": point.position if point else None,
            "anchor": point.anchor if point else None,
        }

    def stored_in(self, spec: RunSpec) -> Place:
        """The place in the run's own labels. Raises if the run does not store it."""
        if self.is_span:
            if self.points[0] == PROMPT_TOKENS and spec.settings.source == "texts":
                raise LakectlError(f"The run {spec.run} has plain texts, and so no prompts. Read {REPLY_TOKENS}.")
            return replace(self, layers=(find_token_layer(spec, self.layers[0]),))
        spec = spec.of_site(self.site)
        layers = tuple(find_layer(spec, layer) for layer in self.layers)
        return replace(self, layers=layers, points=tuple(find_point(spec, point) for point in self.points))


@dataclass(frozen=True)
class Extract:
    """Some rows, read at one place."""

    population: Population
    place: Place

    @property
    def key(self) -> tuple[str, Place]:
        """Extracts with the same key are read together, as one slice. It holds all of a layer's heads."""
        return self.population.run, replace(self.place, head=None)


@dataclass(frozen=True)
class Cell:
    extract: Extract
    method: str
    recipe: str
    transfers: tuple[Extract, ...]  # test sets besides the extract's own test rows

    @property
    def can_be_live(self) -> bool:
        """Whether a gate can know its verdict before the reply has ended."""
        place = self.extract.place
        if self.method == ROLLING_MAX:
            return place.points == (REPLY_TOKENS,)
        return place.live_offset is not None and place.site == RESIDUAL


def plan_cells(specs: Mapping[str, RunSpec], source: RowSource, options: SweepOptions) -> list[Cell]:
    runs = [find_run(specs, run) for run in options.runs] or [spec for spec in specs.values() if not spec.parent]
    tasks = [TASKS[name] for name in options.tasks or (() if options.targets else TASKS)]
    tasks += [_target_task(source, column, options) for column in options.targets]
    cells, folds = [], int(options.folds) if options.folds else None
    for spec, task in product(_at_sites(runs, options.sites or [RESIDUAL]), tasks):
        present = source.hint_types(spec.run, options.where, task.target)
        asked = options.hint_types or ([POOLED] if task.target else present)
        balance = options.balance and task.binary  # in hint recovery, every letter is hinted alike
        hint_types = [name for name in asked if name in present or (name == POOLED and present)]
        places = [*_places(spec, task, source, options), *_spans(spec, task, source, options)]
        for hint_type, place in product(hint_types, places):
            population = Population(spec.run, task, hint_type, options.where, balance, options.include_mentions, folds)
            extract = Extract(population, place)
            transfers = tuple(
                dict.fromkeys(other for other in _transfers(extract, specs, source, options) if other != extract)
            )
            methods = options.methods or (_DEFAULT_METHODS if place.head is None else _METHODS_FOR_A_HEAD)
            suited = [method for method in methods if (method in TOKEN_METHODS) == place.is_span]
            cells += [Cell(extract, method, options.recipe, transfers) for method in suited]

    _check_request(cells, runs, source, options)
    return cells


def _at_sites(runs: list[RunSpec], sites: Sequence[str]) -> list[RunSpec]:
    """Each run at each of the sites that it stores. Raises for a site that none of them stores."""
    found = []
    for spec, site in product(runs, sites):
        if site in spec.sites or not any(site in other.sites for other in runs):
            found.append(spec.of_site(site))
        else:
            logger.warning("Left out the run %s, which does not store the site %s.", spec.run, site)
    return found


def _target_task(source: RowSource, column: str, options: SweepOptions) -> Task:
    task = source.column_task(column, options.as_classes)
    if task.numeric and (unfit := [method for method in options.methods if method not in _DEFAULT_METHODS]):
        raise LakectlError(
            f"{column} holds numbers, so it is a regression, and {unfit[0]} needs classes. Use --method "
            f"{' or '.join(_DEFAULT_METHODS)}, or pass --as-classes if the numbers are codes."
        )
    if task.numeric:
        logger.info("%s holds numbers, so it is fitted as a regression. If they are codes, pass --as-classes.", column)
    elif task.binary:
        logger.info("%s is read as two classes: %r against %r.", column, task.positive, task.negative_class)
    else:
        logger.info("%s is read as several classes.", column)
    return task


def _check_request(cells: list[Cell], runs: list[RunSpec], source: RowSource, options: SweepOptions) -> None:
    """Raise or warn for any part of the request that gave no cell, so that none is dropped in silence."""
    targets: Sequence[str | None] = [*options.targets] or [None]
    present = {
        spec.run: {name for target in targets for name in source.hint_types(spec.run, options.where, target)}
        for spec in runs
    }
    available = sorted(set().union(*present.values()))
    kind = f"reply with a value of {' or '.join(options.targets)}" if options.targets else "hinted reply"
    if not available and options.targets and not options.where:
        raise LakectlError(f"The runs have no {kind}. Name another --run, or add values with `lakectl annotate`.")
    if not available and options.where and (options.targets or any(source.hint_types(run, None) for run in present)):
        raise LakectlError(
            f"No {kind} matches {options.where}. Loosen --where; `lakectl stats` shows what the lake holds."
        )
    if not available:
        columns = source.possible_targets()
        fix = f"Give --target one of its columns: {', '.join(columns)}."
        if not columns:
            fix = "Ingest some, or add a column with `lakectl annotate` or `lakectl judge` and give it as --target."
        raise LakectlError(f"The lake has no hinted replies to probe. {fix}")
    if unknown := [name for name in options.hint_types if name not in (*available, POOLED)]:
        raise LakectlError(
            f"No selected reply has the hint type {unknown[0]!r}. Choose among: {', '.join(available)}, {POOLED}."
        )
    for spec in runs:
        if not present[spec.run]:
            among = " that meets --where" if options.where else ""
            logger.warning("Left out the run %s, which has no %s to probe%s.", spec.run, kind, among)
    if options.transfer and not any(cell.transfers for cell in cells):
        raise LakectlError(
            f"The selected rows have no other {' or '.join(options.transfer)} of the same model and settings to "
            "test on. Ingest one, loosen --where, or leave out --transfer."
        )
    tested = {other.population.where for cell in cells for other in cell.transfers}
    if unused := [where for where in options.test_where if where not in tested]:
        raise LakectlError(f"No other {kind} of the same model and settings matches {unused[0]}. Loosen --test-where.")


def _places(spec: RunSpec, task: Task, source: RowSource, options: SweepOptions) -> list[Place]:
    """`spec` is of one site. Each head is a place of its own, unless the places are combined."""
    layers = _layers(spec, spec.layers, task.every_layer or spec.site == HEADS, options)
    stored, asked = _stored_points(spec, source), [point for point in options.positions if point not in SPANS]
    points = asked or [point for point in task.positions if point in stored] or stored
    if "all" in points:
        points = stored
    # In the run's own labels where it has them. Any other point becomes a cell that fails, and says why.
    found = [Point(label).among(spec.points) for label in points]
    points = list(dict.fromkeys(label if own is None else own for label, own in zip(points, found, strict=True)))
    if options.combine and len(layers) * len(points) > 1:
        return [Place(tuple(layers), tuple(points), options.combine, spec.site)]
    heads = range(spec.head_shape[0]) if spec.head_shape and not options.combine else [None]
    return [Place((layer,), (point,), None, spec.site, head) for layer, point, head in product(layers, points, heads)]


def _spans(spec: RunSpec, task: Task, source: RowSource, options: SweepOptions) -> list[Place]:
    """The places of the probes over tokens. A run that stores no tokens gets a cell that fails, and says why."""
    if not set(options.methods) & set(TOKEN_METHODS):
        return []
    layers = _layers(spec, spec.token_layers or spec.layers[-1:], task.every_layer, options)
    asked = [point for point in dict.fromkeys(options.positions) if point in SPANS]
    spans = _present_spans(spec, source) if "all" in options.positions else asked or [REPLY_TOKENS]
    return [Place((layer,), (span,)) for layer, span in product(layers, spans)]


def _layers(spec: RunSpec, stored: list[int], all_by_default: bool, options: SweepOptions) -> list[int]:
    layers: Sequence[Any] = options.layers or (stored if all_by_default else stored[-1:])
    if "all" in layers:
        return stored
    try:
        return list(dict.fromkeys(absolute_layer(operator.index(layer), spec.n_layers) for layer in layers))
    except TypeError as error:
        raise LakectlError(f"Give --layers whole numbers or `all`, not {layers}.") from error


def _present_spans(spec: RunSpec, source: RowSource) -> list[PointLabel]:
    possible = [REPLY_TOKENS] if spec.settings.source == "texts" else SPANS
    return [span for span in possible if Point(span).present_in(source.replies(spec.run)).any()]


def _stored_points(spec: RunSpec, source: RowSource) -> list[PointLabel]:
    """The run's points, without the anchors that no reply has, such as `think_end` if the model does not think."""
    replies = source.replies(spec.run)
    return [*spec.positions, *(anchor for anchor in spec.anchors if Point(anchor).present_in(replies).any())]


def _transfers(
    extract: Extract, specs: Mapping[str, RunSpec], source: RowSource, options: SweepOptions
) -> Iterator[Extract]:
    """The other test sets that the options ask for. Only runs of one setup are compared."""
    population, place = extract.population, extract.place
    kin = [run for run, spec in specs.items() if spec.setup == specs[population.run].setup]

    def elsewhere(**changes: Any) -> Extract:
        return Extract(replace(population, **changes), place)

    def hint_types(run: str, where: str | None) -> list[str]:
        return source.hint_types(run, where, population.task.target)

    def has_own_type(run: str, where: str | None) -> bool:
        present = hint_types(run, where)
        return bool(present) if population.hint_type == POOLED else population.hint_type in present

    if "hint_type" in options.transfer:
        yield from (elsewhere(hint_type=name) for name in hint_types(population.run, population.where))
    if "dataset" in options.transfer:
        yield from (elsewhere(run=run) for run in kin if has_own_type(run, population.where))
    if "position" in options.transfer:
        points_of = _present_spans if place.is_span else _stored_points
        for point in points_of(specs[population.run].of_site(place.site), source):
            yield Extract(population, replace(place, points=(point,)))
    for where, run in product(options.test_where, kin):
        names = [population.hint_type] if has_own_type(run, where) else hint_types(run, where)
        yield from (elsewhere(run=run, where=where, hint_type=name) for name in names)
