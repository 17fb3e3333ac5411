"""Answering a run's test prompts again with a probe's direction added to the residual stream."""

import logging
import math
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np

from ...errors import LakectlError
from ...ingest.generation.progress import Progress
from ...ingest.generation.stream import block_batches, stream
from ...ingest.model.checkpoint import run_checkpoint
from ...ingest.model.loaded import EngineChoices, LoadedModel, sampler_for, steered_as
from ...ingest.model.template import Prompter
from ...ingest.planning.blocks import RunWork
from ...ingest.planning.disk import bytes_needed, check_disk
from ...ingest.planning.stored import StoredRun
from ...ingest.planning.window import longest_sequence
from ...ingest.sources.rerun import rerun_source
from ...lake.arrays.writer import RunWriter
from ...lake.catalog.database import Catalog
from ...lake.catalog.tables import literal
from ...lake.catalog.task_names import METRIC_NAMES, POOLED, REGRESSION
from ...lake.runs import RunSpec, digest, read_specs
from ...lake.settings import Steering
from ...lake.storage.commits import Commits
from ...options.probing import SteerOptions
from ...query.selection import select
from ..stored import StoredProbe, check_current, default_probe, load_probe
from .direction import FittedRows, separating_direction

logger = logging.getLogger(__name__)

DEFAULT_STRENGTHS = (-0.3, -0.1, 0.0, 0.1, 0.3)
MOST_STRENGTH = 100
_ROWS_FOR_THE_NORM = 512


def steer(store: Commits, catalog: Catalog, options: SteerOptions) -> dict[str, float | None]:
    """One run for each strength and direction. Returns their names, each with its direction's validation figure."""
    strengths = list(dict.fromkeys(float(strength) + 0.0 for strength in options.strengths or DEFAULT_STRENGTHS))
    if not all(math.isfinite(strength) and abs(strength) <= MOST_STRENGTH for strength in strengths):
        raise LakectlError(f"A strength is a multiple of the residual's norm, such as -0.2, up to {MOST_STRENGTH}.")
    connection = catalog.connection()
    probe_id = options.probe_id or default_probe(connection)
    probe = load_probe(store, probe_id, "cpu")
    stored = read_specs(store)
    parent = stored[probe.run]
    _check(probe, parent)
    check_current(connection, probe_id)
    fitted = FittedRows.of(store, connection, stored, probe)
    training, held_out = _sides(fitted)
    found = separating_direction(fitted)
    measure = METRIC_NAMES[fitted.rows.task.metric]
    logger.info("The direction is %s. On its own it has a validation %s of %.2f.", found.name, measure, found.merit)

    random = np.random.default_rng(int(probe_id, 16)).standard_normal(parent.n_features)
    directions = {"probe": found.vector, "random": random / np.linalg.norm(random)}
    norm, specs, runs = _typical_norm(store, catalog, probe, training), [], {}
    pushes = [("probe", strength) for strength in strengths]
    if options.control:  # at strength 0, it would repeat the probe's run
        pushes += [("random", strength) for strength in strengths if strength]
    for name, strength in pushes:
        steering = Steering(probe_id, probe.layers[0], name, strength)
        spec = _steered(parent, steering, (strength * norm * directions[name]).astype(np.float32))
        specs.append(stored.get(spec.run, spec))
        runs[spec.run] = found.merit if name == "probe" else None
    source = rerun_source(store, connection, parent, held_out)
    if not source.items:
        raise LakectlError(f"{parent.run} has no test replies to steer. Ingest more rows.")
    works = [RunWork.of(StoredRun(store, spec), source) for spec in specs]
    left = [block for work in works for block in work.blocks(store)]
    if not left:
        logger.info("Nothing to do: the lake already holds these strengths.")
        return runs

    total = sum(len(block.examples) for block in left)
    logger.info("Layer %d has a norm of %.1f. %s replies to generate.", probe.layers[0], norm, f"{total:,}")
    check_disk(store.folder, bytes_needed(parent, total * len(parent.points)))
    checkpoint = run_checkpoint(parent.model, parent.revision, options.model)
    examples = [example for block in left for example in block.examples]
    prompter = Prompter.for_settings(checkpoint.tokenizer, parent.settings)
    longest = longest_sequence(checkpoint, prompter, examples, parent.settings.max_new_tokens or 0)
    layers = tuple(sorted({layer for spec in specs for layer in spec.layers}))
    choices = EngineChoices(parent.settings.dtype, options.device, layers, longest, sampler_for(parent.settings))
    loaded = LoadedModel(checkpoint, choices)
    with closing(Progress(total, parent.settings.max_new_tokens)) as progress:
        for work in works:
            writer = RunWriter(store, work.spec, loaded.final_norm)
            work.start(writer)
            with steered_as(loaded.model, writer.spec):
                stream(
                    loaded.engine, block_batches(loaded, [(writer, block) for block in work.blocks(store)]), progress
                )
    return runs


def _check(probe: StoredProbe, parent: RunSpec) -> None:
    probe.check_reads_residual("Steering")
    place = probe.features.place
    if place.is_span:
        raise LakectlError(
            f"The probe {probe.probe_id} weighs many tokens, and steering needs the direction of one state. Take a "
            "probe of another --method."
        )
    several_classes = probe.threshold is None and not probe.task.startswith(REGRESSION)
    if several_classes or len(place.layers) > 1 or place.combine == "concat":
        raise LakectlError(
            f"Steering needs a probe at one layer, for two classes or a number, and {probe.probe_id} is not one."
        )
    if probe.features.norm:
        raise LakectlError("That probe reads states after the final norm. Take one fitted with --recipe default.")
    if parent.parent:
        raise LakectlError(f"The probe {probe.probe_id} was fitted on a steered model. Take one of {parent.parent}.")
    if not parent.settings.max_new_tokens:
        raise LakectlError(
            f"{parent.run} holds texts or replies that were written elsewhere, so there is no generation to repeat "
            "with steering. Ingest prompts with --prompts, and take a probe of that run."
        )


def _sides(fitted: FittedRows) -> tuple[str, str]:
    """Conditions on `responses` for the probe's training replies, and for the held-out ones that are steered."""
    population = fitted.population
    own = f"run = {literal(population.run)} AND finish_reason != 'failed'"
    if not population.task.target:
        own += " AND hint IS NOT NULL"
    if population.hint_type != POOLED:
        own += f" AND hint_type = {literal(population.hint_type)}"
    if not population.folds:
        return f"{own} AND split = 'train'", f"{own} AND split = 'test'"
    # A cross-validated probe has no test rows. Its validation rows are the ones that it was not fitted on.
    training, validation = (
        f"{own} AND group_id IN {literal(fitted.rows.splits[split]['group_id'].unique().tolist())}"
        for split in ("train", "validation")
    )
    return training, validation


def _typical_norm(store: Commits, catalog: Catalog, probe: StoredProbe, training: str) -> float:
    """The median, over training replies, where the probe reads."""
    connection = catalog.connection()
    rows = connection.sql(f"SELECT response_id FROM responses WHERE {training} ORDER BY 1 LIMIT {_ROWS_FOR_THE_NORM}")
    states = select(store, connection, rows, probe.layers, probe.positions, lazy=False)
    return float(np.nanmedian(np.linalg.norm(states.values, axis=-1)))


def _steered(parent: RunSpec, steering: Steering, vector: np.ndarray) -> RunSpec:
    """It stores the steered layer alone; `capture` adds others."""
    setup = digest(parent.setup, asdict(steering))[:8]
    return replace(
        parent,
        run=f"{parent.run.rpartition('-')[0]}-{steering.direction}-{digest(parent.run, asdict(steering))[:8]}",
        setup=setup,
        settings=replace(parent.settings, steering=steering),
        layers=[steering.layer],
        pieces=[],
        unasked=[],
        excerpt=None,
        parent=parent.run,
        steering=vector.tolist(),
    )
