PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2
# A file's tests stay on one worker, so that they share their fixtures.
PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile

.PHONY: install demo bytecode test test-fast test-oldest lint interop

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt excludes.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --excludes excludes.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tuneship demo

# Tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile it all.
bytecode: install
	$(BIN)/python -m compileall -q pipeline

# Real vLLM takes every core, so its tests run afterwards, one at a time.
test: bytecode
	$(PARALLEL) -m "not vllm"
	$(BIN)/pytest -m vllm

# All that needs no real server and no training. tests/conftest.py marks the rest.
test-fast: bytecode
	$(PARALLEL) -m "not slow"

# A quick share of the tests, with each direct dependency but torch at its lower bound.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest tests/oldest/smoke.py \
		tests/merge/test_variants.py::test_several_adapters_with_weights \
		tests/quantize/test_schemes.py::test_repair_keeps_a_layer_and_drifts_less \
		tests/bench/test_load.py \
		tests/registry/test_registries.py::test_publish_promote_roll_back_and_pull \
		tests/registry/test_signing.py::test_sign_publish_verify_and_pull

# MLflow's server is the usual one: only its client is a dependency.
.venv-oldest/installed: .venv/installed scripts/lower_bounds.py
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile --constraint constraints.txt torch
	$(BIN)/python scripts/lower_bounds.py > .venv-oldest/constraints.txt
	$(BIN)/uv pip install --quiet --python .venv-oldest/bin/python \
		--constraint .venv-oldest/constraints.txt --excludes excludes.txt \
		--editable '.[mlflow,oci,sign]' pytest
	ln -sf ../../$(BIN)/mlflow .venv-oldest/bin/mlflow
	touch $@

interop: install .venv-interop/installed
	$(BIN)/pytest tests/interop

.venv-interop/installed: tests/interop/requirements.txt
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install --quiet --constraint constraints.txt torch setuptools wheel
	.venv-interop/bin/pip install --quiet --requirement tests/interop/requirements.txt
	BUILD_CUDA_EXT=0 .venv-interop/bin/pip install --quiet --no-deps --no-build-isolation \
		autoawq==0.2.9 auto-gptq==0.7.1
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
