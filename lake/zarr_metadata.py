"""The metadata and coordinates that make a run's shards a Zarr group for stock readers."""

import warnings

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from .runs import ARRAYS, Plan, RunSpec
from .shards import COMPRESSOR

# Fixed, so that a grown coordinate is still valid under the metadata that a reader already holds.
_COORDINATE_CHUNK = 16_384
_GROUP_METADATA = "zarr.json"


def metadata_files(spec: RunSpec, plan: Plan) -> list[tuple[str, bytes]]:
    """Every file of the group but its shards. The consolidated metadata, which readers start from, is last."""
    files: dict = {}
    store = zarr.storage.MemoryStore(files)
    group = zarr.create_group(store, attributes={"run": spec.run, "model": spec.model})
    questions = [question or f"unused-{index}" for index, question in enumerate(plan.questions)]
    for name, labels, dtype in (
        ("question", questions, str),
        ("hint", plan.hints, str),
        ("layer", spec.layers, "int64"),
        ("position", spec.positions, "float64"),
        ("anchor", spec.anchors, str),
        ("feature", range(spec.n_features), "int64"),
    ):
        group.create_array(
            name, shape=(len(labels),), chunks=(_COORDINATE_CHUNK,), dtype=dtype, dimension_names=[name]
        )[:] = np.array(labels, dtype=object if dtype is str else dtype)
    for array, dimension in ARRAYS.items():
        cell = (len(spec.layers), len(spec.points(array)), spec.n_features)
        group.create_array(
            array,
            shape=(len(questions), len(plan.hints), *cell),
            shards=(spec.block_size, 1, *cell),
            chunks=(spec.chunk_size, 1, 1, 1, spec.n_features),
            dtype="float32",
            fill_value=np.nan,
            compressors=[
                BloscCodec(cname=COMPRESSOR.cname, clevel=COMPRESSOR.clevel, shuffle="shuffle", typesize=4),
                Crc32cCodec(),
            ],
            # The default separator would cost four directories for each shard.
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=["question", "hint", "layer", dimension, "feature"],
        )
    with warnings.catch_warnings():
        # Outside the spec, and harmless to other readers; xarray warns when it is absent.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(store)
    names = sorted(files, key=lambda name: (name == _GROUP_METADATA, name.endswith(_GROUP_METADATA), name))
    return [(f"{spec.zarr_path}/{name}", files[name].to_bytes()) for name in names]
