PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON312 ?= python3.12
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal
# The tests start many processes, each of which would otherwise compile every module anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-newer test-jax-0.11 test-jax-newest lint kernels

demo: $(VENV)/installed
	$(BIN)/jaxsched compare

test: $(VENV)/installed-test
	$(BIN)/$(PYTEST) -m 'not slow'

test-slow: $(VENV)/installed-test
	$(BIN)/$(PYTEST) -m slow

test-all: $(VENV)/installed-test
	$(BIN)/$(PYTEST)

# On Python 3.12, with jax 0.11 and with the newest: the tests marked `short`, or with ONLY= all of them.
# Each version has one process, so that `make -j2` runs both at once.
ONLY ?= short
test-newer: test-jax-0.11 test-jax-newest

test-jax-0.11: JAX := jax==0.11.*
test-jax-newest: JAX := jax
test-jax-0.11 test-jax-newest: test-%: $(VENV)/installed-test
	$(BIN)/uv venv -q --clear --python $(PYTHON312) .venv-$*
	$(BIN)/uv pip install -q --upgrade --python .venv-$* -e '.[test]' '$(JAX)'
	.venv-$*/bin/python -c 'import jax; print("jax", jax.__version__)'
	.venv-$*/bin/pytest -q -m '$(ONLY)'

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

$(VENV)/installed-test: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q uv
	$(BIN)/uv pip install -q --python $(VENV) -e '.[test]'
	touch $@ $(VENV)/installed
