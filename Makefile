PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test lint

install: .venv/installed

.venv/installed: pyproject.toml $(wildcard plugins/*/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]' $(addprefix -e ,$(wildcard plugins/*))
	touch $@

quickstart: install
	$(BIN)/oodbench run benchmarks/quickstart.toml
	$(BIN)/oodbench report --study runs/quickstart
	$(BIN)/oodbench report --study runs/quickstart --plot probit

test: install
	$(BIN)/pytest -n 2 --dist worksteal tests plugins

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
