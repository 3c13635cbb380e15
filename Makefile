PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON312 ?= python3.12
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal
# The tests start many processes, each of which would otherwise compile every module anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-newer lint kernels

demo: $(VENV)/installed
	$(BIN)/jaxsched compare

test: $(VENV)/installed-test
	$(BIN)/$(PYTEST) -m 'not slow'

test-slow: $(VENV)/installed-test
	$(BIN)/$(PYTEST) -m slow

test-all: $(VENV)/installed-test
	$(BIN)/$(PYTEST)

# On Python 3.12, with jax 0.11 and then with the newest: the tests marked `short`, or with ONLY= all of them.
ONLY ?= short
test-newer: $(VENV)/installed-test
	$(BIN)/uv venv -q --clear --python $(PYTHON312) .venv-newer
	set -e; for jax in 'jax==0.11.*' jax; do \
	  $(BIN)/uv pip install -q --upgrade --python .venv-newer -e '.[test]' "$$jax"; \
	  .venv-newer/bin/python -c 'import jax; print("jax", jax.__version__)'; \
	  .venv-newer/bin/$(PYTEST) -m '$(ONLY)'; \
	done

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# Compiles every kernel for an H100 and for Arm. It needs neither.
kernels: $(VENV)/installed-test
	$(BIN)/python -m eval.kernels.assemble

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/installed-test: $(VENV)/installed
	$(BIN)/pip install -q -e '.[test]'
	touch $@
