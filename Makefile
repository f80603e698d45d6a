PYTHON ?= python3
BIN := .venv/bin
# Tests that need real data, a download, a browser or a minute run with `make test MARKS=`.
MARKS ?= not data and not download and not browser and not slow
PYTEST := pytest --numprocesses auto --maxprocesses 4 -m "$(MARKS)"

.PHONY: demo test

demo: .venv/installed
	$(BIN)/epsball demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python torchattacks torchattack robustbench
	touch $@
