"""Exporting a selection as a smaller lake."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePath

import duckdb
import pyarrow as pa

from ...errors import LakectlError
from ...lake.points import RESIDUAL, Point, PointLabel, absolute_layer, along
from ...lake.runs import RunSpec, digest, read_specs
from ...lake.storage.commits import Commits
from ...lake.storage.new_lake import is_unfinished, new_lake
from ...lake.storage.set_aside import SET_ASIDE
from ...lake.storage.store import find_store, resolve
from ...lake.upkeep.excerpt import Excerpt
from ...lake.upkeep.merge import open_other, would_gain
from ..labels import find_layer, find_point


def write_excerpt(
    store: Commits,
    connection: duckdb.DuckDBPyConnection,
    chosen: pa.Table,
    output: str | os.PathLike,
    layers: Sequence[int] | None,
    points: Sequence[PointLabel] | None,
    overwrite: bool,
    site: str | None = None,
) -> int:
    """Returns the number of replies, with the unhinted ones that came along."""
    excerpt, folder = Excerpt(store, connection, chosen), resolve(output)
    stored = [[*spec.pieces, *spec.token_layers] for spec in excerpt.specs]
    mark = digest(excerpt.fingerprint(), stored, layers, points, site)
    specs = [_narrowed(spec, layers, points, site, mark) for spec in excerpt.specs]
    source, target = PurePath(store.folder.root), PurePath(folder.root)
    if source.is_relative_to(target) or source in target.parents[1:]:
        raise LakectlError(f"{output} is the lake that is being read, or among its files. Give another name.")
    marks = set() if is_unfinished(folder) else {spec.excerpt for spec in read_specs(find_store(output)).values()}
    if None in marks or (not marks and folder.exists(SET_ASIDE)):  # a repair may have set all of its runs aside
        raise LakectlError(
            f"{output} is already a lake, with runs of its own, so it is never overwritten. Give another name."
        )
    if marks and not overwrite:
        if marks == {mark}:
            return len(excerpt.replies)
        raise LakectlError(
            f"{output} is already a lake, with other replies, states or labels. Give another name, or pass --overwrite."
        )
    if marks:
        _check_nothing_is_lost(store, output)
    with new_lake(folder) as draft:
        excerpt.write(draft, specs)
    return len(excerpt.replies)


def _check_nothing_is_lost(store: Commits, output: str | os.PathLike) -> None:
    """An export is a lake like any other, so work may have been done in it that exists nowhere else."""
    try:
        own = would_gain(store, open_other(output)).lines()
    except LakectlError as error:
        raise LakectlError(
            f"{output} is not overwritten, since it may hold work that this lake lacks. Give another name, or delete "
            f"it yourself. The two were compared as for a merge: {error}"
        ) from error
    if own:
        raise LakectlError(
            f"{output} is not overwritten, since it holds what this lake lacks ({'; '.join(own)}). To keep that, run "
            f"`lakectl merge {output}` first. Otherwise give another name, or delete it yourself."
        )


def _narrowed(
    spec: RunSpec, layers: Sequence[int] | None, points: Sequence[PointLabel] | None, site: str | None, mark: str
) -> RunSpec:
    """Each site keeps what it has of the layers and points that are asked for.

    The residual's arrays cannot be empty, so it keeps its first layer, position or anchor if it has none of them.
    Every token's states are kept at the layers that are asked for, unless only some points or another site are.
    """
    named = {absolute_layer(layer, spec.n_layers): layer for layer in layers or () if not isinstance(layer, str)}
    token_layers = [layer for layer in spec.token_layers if not layers or layer in named]
    if points or site not in (None, RESIDUAL):
        token_layers = []
    sites = [spec.of_site(name) for name in ([site] if site else spec.sites)]
    held = {named.get(layer) for layer in chain(token_layers, *(one.layers for one in sites))}
    for layer in [layer for layer in layers or () if layer not in held]:
        find_layer(sites[0], layer)  # raises
    for point in points or ():
        if all(Point(point).among(one.points) is None for one in sites):
            find_point(sites[0], point)  # raises

    def kept(one: RunSpec) -> tuple[list[int], list[PointLabel]]:
        own_points = [label for label in one.points if not points or Point(label).among(points) is not None]
        return [layer for layer in one.layers if not layers or layer in named], own_points

    own_layers, own_points = kept(spec) if site in (None, RESIDUAL) else ([], [])
    narrowed = replace(
        spec,
        layers=own_layers or spec.layers[:1],
        token_layers=token_layers,
        positions=along("position", own_points) or spec.positions[:1],
        anchors=along("anchor", own_points) or spec.anchors[:1],
        pieces=[],
        excerpt=mark,
    )
    for one in sites:
        if one.site != RESIDUAL and all(kept(one)):
            narrowed = narrowed.with_pieces(narrowed.pieces_for(*kept(one), [one.site], one.head_shape))
    return narrowed
