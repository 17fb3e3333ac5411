"""A sweep: plan the cells, skip those that are stored, and fit the rest slice by slice."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import duckdb
import pandas as pd

from ...errors import LakectlError, memory_errors
from ...lake.catalog.database import Catalog
from ...lake.runs import read_specs
from ...lake.storage.commits import Commits
from ...options.probing import SweepOptions
from ...query.selection import RowReader
from ...query.statistics.comparison import with_own_answer
from ...query.statistics.results import results_table
from ...runtime.cluster import connect, spread
from ...runtime.devices import resolve_device
from ...runtime.progress import counting_bar
from .identity import PlannedProbe, plan_probe
from .layer_choice import plan_layer_choices
from .plan import plan_cells
from .row_source import RowSource
from .rows import forget_tables
from .runner import ProbeRunner
from .shared_controls import SharedControls
from .slices import SliceKey, SliceReader
from .texts import with_texts
from .token_slice import REPLY_COLUMNS

logger = logging.getLogger(__name__)

Work = list[tuple[SliceKey, list[PlannedProbe]]]


def run_sweep(store: Commits, catalog: Catalog, options: SweepOptions) -> pd.DataFrame:
    if not options.scheduler:  # with one, the device is the workers' and cannot be checked here
        resolve_device(options.device)
    specs, connection = read_specs(store), catalog.connection()
    source = RowSource(connection, specs)
    probes = [plan_probe(cell, specs, source) for cell in plan_cells(specs, source, options)]
    if all(probe.problem for probe in probes):  # a mistake in the request, which leaves no trace in the lake
        raise LakectlError(probes[0].problem)

    runs = {test.extract.population.run for probe in probes for test in probe.tests}
    readers = {
        site: RowReader.open(store, [specs[run].of_site(site) for run in runs if site in specs[run].sites])
        for site in {probe.cell.extract.place.site for probe in probes}
    }
    locations = {run: source.replies(run)[REPLY_COLUMNS] for run in runs}
    fit = functools.partial(_fit_slices, store, readers, locations, options.device)
    controls = _shared_controls(connection)

    def complete(wanted: list[PlannedProbe]) -> None:
        work = _work_left(wanted, set(store.names("result")))
        n_left = sum(len(some) for _, some in work)
        if n_left < len(wanted) and wanted is probes:
            logger.info("%d of %d probes are already in the lake.", len(probes) - n_left, len(probes))
        if work and options.scheduler:
            with connect(options.scheduler) as client:
                spread(client, fit, work, lambda item: len(item[1]), "probe")
        elif work:
            with counting_bar(n_left, "probe") as bar:
                fit(work, bar.update, controls)

    complete(probes)
    choices = plan_layer_choices(probes, catalog.connection()) if options.folds else []
    complete(choices)
    result_ids = [test.result_id for probe in probes + choices for test in probe.tests]
    return with_own_answer(catalog.connection(), results_table(catalog.connection(), result_ids))


def _shared_controls(connection: duckdb.DuckDBPyConnection) -> SharedControls:
    return SharedControls(functools.partial(with_texts, connection))


def _work_left(probes: list[PlannedProbe], stored: set[str]) -> Work:
    """The probes that lack a result, each with only those tests, by slice."""
    by_slice: dict[SliceKey, list[PlannedProbe]] = {}
    for probe in probes:
        if tests := [test for test in probe.tests if test.result_id not in stored]:
            by_slice.setdefault(probe.cell.extract.key, []).append(replace(probe, tests=tests))
    # By layer and then by run, so that the test rows of a transfer are still cached when the next probe needs them.
    return sorted(by_slice.items(), key=lambda item: (item[0][1].layers, item[0][0]))


def _fit_slices(
    store: Commits,
    readers: dict[str, RowReader],
    locations: dict[str, pd.DataFrame],
    device: str | None,
    work: Work,
    on_probe: Callable[[], object] = lambda: None,
    controls: SharedControls | None = None,
) -> None:
    """Each slice is read while the one before it is fitted. A worker is given no controls, and fits its own."""
    slices = SliceReader(store, readers, locations)
    runner = ProbeRunner(store, slices, controls or _shared_controls(Catalog(store).connection()), device)
    for _, probes in work:
        for probe in probes:
            runner.expect(probe)
    with memory_errors(), ThreadPoolExecutor(1) as prefetcher, ExitStack() as afterwards:
        afterwards.callback(forget_tables)
        upcoming = prefetcher.submit(slices.own, *work[0])
        for number, (_, probes) in enumerate(work, 1):
            own = upcoming.result()
            if number < len(work):
                upcoming = prefetcher.submit(slices.own, *work[number])
            for probe in probes:
                runner.run(probe, own)
                on_probe()
