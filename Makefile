PYTHON ?= python3
BIN := .venv/bin
# Tests that need real data, a download, a browser or a minute run with `make test MARKS=`.
MARKS ?= not data and not download and not browser and not slow
PYTEST := pytest --numprocesses auto --maxprocesses 4 -m "$(MARKS)"
FLOORS := .venv/floors
INSTALL_IN_FLOORS := $(BIN)/uv pip install --quiet --python $(FLOORS)

.PHONY: demo test floors

demo: .venv/installed
	$(BIN)/epsball demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# The tests on the lowest version of each dependency. The test tools are added afterwards, at any version that fits.
floors: .venv/installed
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FLOORS)
	$(INSTALL_IN_FLOORS) --resolution lowest-direct --editable ".[transformers,diffusion]"
	$(INSTALL_IN_FLOORS) --editable ".[dev]"
	$(INSTALL_IN_FLOORS) --no-deps torchattacks
	OMP_NUM_THREADS=1 $(FLOORS)/bin/$(PYTEST)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps torchattacks
	touch $@
