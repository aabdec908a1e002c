# Each target sets up what it needs in .venv; only Python 3.11 or later and make are required.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-install lint format clean

demo: .venv/installed
	mkdir -p build
	$(BIN)/python -m models sample build/sample
	$(BIN)/onnx-opt optimize build/sample/model.onnx -o build/sample/optimized.onnx --target cuda --verify
	$(BIN)/onnx-opt run build/sample/optimized.onnx --inputs build/sample/inputs_0.npz

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8

test-install:
	PYTHON=$(PYTHON) .ci/test-install

lint: .venv/installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf .venv build *.egg-info .*_cache .hypothesis

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ .venv/installed
