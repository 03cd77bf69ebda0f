PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint interop

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tuneship demo

test: install
	$(BIN)/pytest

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
