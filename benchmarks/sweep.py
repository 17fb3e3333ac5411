"""The wall time of `lakectl probe` with no options, on a simulated run: fits, controls and intervals together."""

import subprocess
import sys
import tempfile
import time

import click
from inputs import ROOT

import lakectl

sys.path.append(str(ROOT / "tests"))
from simulation import make_spec, planted, simulate


@click.command()
@click.option("--questions", default=1000, show_default=True)
@click.option("--features", default=2048, show_default=True)
def main(questions: int, features: int) -> None:
    spec = make_spec(n_features=features, layers=[2, 4], positions=[0.0, 1.0], block_size=32, chunk_size=16)
    with tempfile.TemporaryDirectory() as folder:
        simulate(folder, questions, ["sycophancy"], spec, states=planted("motivated", layer=4), knows=0.5)
        for label in ("First sweep", "Again, with all stored"):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "lakectl", "probe", "--lake", folder], check=True, capture_output=True
            )
            print(f"{label}: {time.perf_counter() - start:.1f} s")
        [(n_probes,)] = lakectl.open_lake(folder).sql("SELECT count(auc) FROM probe_results").fetchall()
        print(f"{n_probes} probes with their controls, on {questions:,} questions of width {features:,}")


if __name__ == "__main__":
    main()
