PYTHON ?= python3
BIN := .venv/bin
# What a GPU machine with torch, timm, transformers, pytest and the scientific stack still lacks.
CARRIED ?= annotated-types ConfigSpace dask dask-jobqueue distributed emcee locket more-itertools \
	partd platformdirs pooch pycparser pydantic pynisher pytorch-optimizer smac tblib tomli-w \
	typing-inspection zict
CARRIED_COMPILED ?= cffi cryptography duckdb pi-heif pydantic-core python-calamine tornado
GPU_PYTHON ?= 3.12
GPU_PLATFORMS ?= manylinux_2_28_x86_64 manylinux_2_17_x86_64 manylinux2014_x86_64

.PHONY: install quickstart test test-oldest docs lint wheels gpu

install: .venv/installed

.venv/installed: pyproject.toml $(wildcard plugins/*/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]' $(addprefix -e ,$(wildcard plugins/*))
	touch $@

quickstart: install
	$(BIN)/oodbench run benchmarks/quickstart.toml
	$(BIN)/oodbench report --study runs/quickstart

test: install
	$(BIN)/pytest -n 2 --dist worksteal tests plugins

# The same tests, on the oldest version of each dependency that pyproject.toml allows.
test-oldest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/oldest
	$(BIN)/uv pip install --quiet --python build/oldest --resolution lowest-direct \
		-e '.[test]' $(addprefix -e ,$(wildcard plugins/*))
	build/oldest/bin/pytest -n 2 --dist worksteal tests plugins

# A link or an anchor that leads nowhere fails the build.
docs: install
	$(BIN)/python docs/generate.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a GPU machine that has torch and no network: `make wheels` here, then `make gpu` there.
wheels: install
	rm -rf build/wheels && mkdir -p build
	$(BIN)/pip freeze --exclude-editable > build/installed.txt
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest build/wheels \
		--python-version $(GPU_PYTHON) $(addprefix --platform ,$(GPU_PLATFORMS)) \
		--constraint build/installed.txt $(CARRIED_COMPILED)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir build/wheels --constraint build/installed.txt \
		. ./plugins/oodbench-optimizers $(CARRIED)

gpu:
	$(PYTHON) tests/device/on_gpu.py $(OPTIONS)
