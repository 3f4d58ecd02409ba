PYTHON ?= python3
BIN := .venv/bin
NEWER_PYTHON ?= python3.13
VERSIONS ?= .venv/versions
PYTEST_ARGS ?= -n 2

.PHONY: demo test golden versions test-lowest test-newest lint bench figures
.PRECIOUS: .venv/.has-%

demo: .venv/.has-datasets
	$(BIN)/shapeform fit "nettfa ~ tc(inc, age; e401k, s=2, convex) + lin(fsize)" dataset:401k

test: .venv/.has-test
	$(BIN)/pytest -q $(PYTEST_ARGS)

golden: .venv/.has-test
	$(BIN)/python -m tests.golden.update

# make versions NEWER_PYTHON=/path/to/python tests both ends of what pyproject.toml allows.
versions: test-lowest test-newest

test-lowest: INTERPRETER = $(PYTHON)
test-lowest: RESOLUTION = lowest-direct
# Old releases use what their own, newer, dependencies have deprecated.
test-lowest: FILTERS = -W ignore::DeprecationWarning
# CVXPY 1.8 finds the shape of a sum by adding up uninitialised memory.
test-lowest: FILTERS += -W "ignore:invalid value encountered in reduce:RuntimeWarning"
test-newest: INTERPRETER = $(NEWER_PYTHON)
test-newest: RESOLUTION = highest
test-lowest test-newest: UV = $(VERSIONS)/uv/bin/uv
test-lowest test-newest: test-%: | $(VERSIONS)/uv/bin/uv
	$(UV) venv --quiet --allow-existing --python $(INTERPRETER) $(VERSIONS)/$*
	$(UV) pip install --quiet --python $(VERSIONS)/$* --upgrade --resolution $(RESOLUTION) \
		--requirements pyproject.toml --extra test
	PYTHONPATH="$(CURDIR)" $(VERSIONS)/$*/bin/pytest -q $(FILTERS) $(PYTEST_ARGS)

$(VERSIONS)/uv/bin/uv:
	$(PYTHON) -m venv $(VERSIONS)/uv
	$(VERSIONS)/uv/bin/python -m pip install --quiet uv

lint: .venv/.has-test .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# make bench ONLY="fits maxmin" runs some of the files in tests/benchmarks.
bench: .venv/.has-bench
	$(BIN)/python -m tests.benchmarks $(ONLY)

figures: .venv/.has-datasets
	$(BIN)/python docs/figures/draw.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
