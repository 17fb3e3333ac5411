PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The release of torch that the tests are run on. Linux machines without a GPU get its CPU build.
TORCH := torch==2.13.0
CPU_WHEELS := https://download.pytorch.org/whl/cpu

.PHONY: demo test lint bench

demo: $(VENV)/installed
	$(BIN)/lakectl demo

test: $(VENV)/installed
	$(BIN)/pytest

# mypy needs the package under its own name, which the repository's root does not have.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r $$link' EXIT && ln -s $(CURDIR) $$link/lakectl && cd $$link && \
	$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache \
		lakectl/__init__.pyi $(addprefix lakectl/,api.py cli.py errors.py console ingest lake probes query)
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/ingest.py
	$(BIN)/python benchmarks/reading.py
	$(BIN)/python benchmarks/rfm.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
		$(BIN)/pip install --quiet --no-deps --retries 0 --index-url $(CPU_WHEELS) $(TORCH) || \
		$(BIN)/pip install --quiet $(TORCH); \
	fi
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps trl==1.21.0  # the tests read its copies of real chat templates
	touch $@
