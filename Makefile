PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test mypy pytest benchmark

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/dgcli demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --no-print-directory -j2 mypy pytest

mypy: install
	$(BIN)/mypy

pytest: install
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

benchmark: install
	$(BIN)/python -m tests.benchmarks
