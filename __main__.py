"""The process that runs the command line."""

import atexit
import gc
import os
import sys

from .runtime.cpus import limit_arithmetic_threads
from .runtime.progress import refresh_seconds


def start() -> None:
    # Looking for cycles among the imports' objects takes a tenth of a brief verb's time, and these make none.
    if sys.argv[1:2] in (["sql"], ["stats"], ["info"], ["show"]):
        gc.disable()
        atexit.register(gc.freeze)
    limit_arithmetic_threads()
    os.environ.setdefault("TQDM_MININTERVAL", str(refresh_seconds()))  # for the bars of the libraries that load models
    from .cli import main

    main(prog_name="lakectl")


if __name__ == "__main__":
    start()
