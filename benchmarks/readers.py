"""Ways to get from SQL to the same states. As a program, it times one of them from the opening of the lake."""

import hashlib
import importlib
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

import lakectl

RUN, CELL = "mmlu", {"layer": 4, "position": 1.0}
Reader = Callable[[str], np.ndarray]  # from a condition on `responses`


def write_copies(lake: lakectl.Lake, folder: Path) -> None:
    """The one cell, as each rival reads it best."""
    from zarr.codecs import BloscCodec

    whole = lake.activations(RUN).sel(CELL).load()
    np.save(folder / "copy.npy", whole.values)
    encoding = {"chunks": (32, *whole.shape[1:]), "compressors": BloscCodec(cname="zstd", clevel=3, shuffle="shuffle")}
    whole.to_zarr(folder / "copy.zarr", encoding={"residual": encoding}, consolidated=False)


def _rows(lake: lakectl.Lake, columns: str, where: str) -> dict[str, np.ndarray]:
    table = lake.sql(f"SELECT {columns} FROM responses WHERE {where} ORDER BY question_index, hint_index").df()
    return {name: table[name].to_numpy() for name in table}


def _by_label(lake: lakectl.Lake, array: xr.DataArray, where: str) -> np.ndarray:
    rows = _rows(lake, "question_id AS question, concat_ws(':', hint_type, hint) AS hint", where)
    return array.sel({name: xr.DataArray(labels) for name, labels in rows.items()}).values


def _places(lake: lakectl.Lake, where: str) -> tuple[np.ndarray, ...]:
    return tuple(_rows(lake, "question_index, hint_index", where).values())


def select(lake: lakectl.Lake, _: Path) -> Reader:
    return lambda where: lake.select(where, **CELL).values


def xarray_on_its_copy(lake: lakectl.Lake, folder: Path) -> Reader:
    return partial(_by_label, lake, xr.open_zarr(folder / "copy.zarr", consolidated=False).residual)


def memory_map(lake: lakectl.Lake, folder: Path) -> Reader:
    mapped = np.load(folder / "copy.npy", mmap_mode="r")
    return lambda where: mapped[_places(lake, where)]


def activations(lake: lakectl.Lake, _: Path) -> Reader:
    return partial(_by_label, lake, lake.activations(RUN).sel(CELL))


def xarray_on_the_lake(lake: lakectl.Lake, _: Path) -> Reader:
    return partial(_by_label, lake, xr.open_zarr(f"{lake.path}/runs/{RUN}.zarr").residual.sel(CELL))


def tensorstore(lake: lakectl.Lake, _: Path) -> Reader:
    import tensorstore

    array = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{lake.path}/runs/{RUN}.zarr/residual"}).result()
    cell = array[:, :, 2, 1]
    return lambda where: cell[_places(lake, where)].read().result()


def main(reader: str, lake: str, folder: str, where: str) -> None:
    """Prints the seconds and a hash of the states."""
    # Libraries import much on first use, so each process first imports all that the one before it did.
    imports = Path(folder, f"{reader}.imports")
    for module in imports.read_text().split() if imports.exists() else ():
        with suppress(ImportError):  # some entries of `sys.modules` are made by other modules
            importlib.import_module(module)
    start = time.perf_counter()
    states = globals()[reader](lakectl.open_lake(lake), Path(folder))(where)
    seconds = time.perf_counter() - start
    imports.write_text(" ".join(sys.modules))
    print(json.dumps([seconds, hashlib.sha256(np.ascontiguousarray(states)).hexdigest()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
