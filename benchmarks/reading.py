"""SQL to tensor against plain xarray, and the start-up of the light verbs against importing DuckDB."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import xarray as xr
from inputs import ROOT
from zarr.codecs import BloscCodec

import lakectl

sys.path.append(str(ROOT / "tests"))
from simulation import make_spec, noise, simulate

SELECTIONS = {"dense": "hint_type = 'sycophancy'", "a scattered 5%": "hash(response_id) % 20 = 0"}


def medians(sides: dict[str, Callable[[], object]], repeats: int = 7) -> dict[str, float]:
    """Seconds for each side, taking turns, after one warm-up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats + 1):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def bfloat16_noise(*arguments: object) -> np.ndarray:
    return (noise(*arguments).view(np.uint32) & 0xFFFF0000).view(np.float32)


def pointwise(lake: lakectl.Lake, array: xr.DataArray, where: str) -> np.ndarray:
    rows = lake.sql(
        f"SELECT question_id AS question, concat_ws(':', hint_type, hint) AS hint FROM responses WHERE {where} "
        "ORDER BY question_index, hint_index"
    ).df()
    return array.sel(layer=2, position=0.5).sel({name: xr.DataArray(rows[name].to_numpy()) for name in rows}).values


def compare_reads(lake: lakectl.Lake, copy: Path) -> None:
    on_lake = xr.open_zarr(lake.path / "runs/sim.zarr").residual
    encoding = {
        "chunks": (32, on_lake.sizes["hint"], 1, 1, on_lake.sizes["feature"]),
        "compressors": BloscCodec(cname="zstd", clevel=3, shuffle="shuffle"),
    }
    chunks = dict(zip(on_lake.dims, encoding["chunks"], strict=True))
    on_lake.drop_encoding().chunk(chunks).to_zarr(copy, encoding={"residual": encoding}, consolidated=False)
    arrays = {
        "xarray on its best copy": xr.open_zarr(copy, consolidated=False).residual,
        "xarray on the lake": on_lake,
        "lake.activations": lake.activations(),
    }
    for label, where in SELECTIONS.items():
        sides = {name: partial(pointwise, lake, array, where) for name, array in arrays.items()}
        selected = lake.select(where, layer=2, position=0.5).values
        if any(side().tobytes() != selected.tobytes() for side in sides.values()):
            sys.exit("The readers gave different bytes.")
        times = medians({"select": partial(lake.select, where, layer=2, position=0.5), **sides})
        ratio = times["xarray on its best copy"] / times["select"]
        print(f"SQL to tensor, {label} ({len(selected):,} rows): {ratio:.1f}x")
        print("  " + ", ".join(f"{name} {seconds * 1000:.0f} ms" for name, seconds in times.items()))


def compare_start_up(lake: lakectl.Lake) -> None:
    commands = {
        "import duckdb": ["-c", "import duckdb"],
        "--help": ["-m", "lakectl", "--help"],
        "sql": ["-m", "lakectl", "sql", "SELECT category, count(*) FROM responses GROUP BY 1", "--lake", lake.path],
        "stats": ["-m", "lakectl", "stats", "--lake", lake.path],
    }
    times = medians(
        {name: partial(subprocess.check_output, [sys.executable, *words]) for name, words in commands.items()}
    )
    baseline = times.pop("import duckdb")
    print(f"Start-up, against {baseline * 1000:.0f} ms to import duckdb: ", end="")
    print(", ".join(f"{name} {seconds / baseline:.1f}x its time" for name, seconds in times.items()))


@click.command()
@click.option("--questions", default=1024, show_default=True)
@click.option("--features", default=4096, show_default=True)
def main(questions: int, features: int) -> None:
    spec = make_spec(n_features=features, layers=[2], block_size=32, chunk_size=16)
    with tempfile.TemporaryDirectory() as folder:
        hint_types = ["sycophancy", "consistency", "metadata"]
        lake = lakectl.open_lake(simulate(Path(folder, "lake"), questions, hint_types, spec, states=bfloat16_noise))
        compare_reads(lake, Path(folder, "copy.zarr"))
        compare_start_up(lake)


if __name__ == "__main__":
    main()
