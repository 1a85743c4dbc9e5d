PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-fast lint bench gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

quickstart: install
	$(BIN)/misstep train configs/quickstart.yaml $(ARGS)

test: install
	$(BIN)/pytest -q

test-fast: install
	$(BIN)/pytest -q -m "not slow"

bench: install
	@$(BIN)/python benchmarks/speed.py $(ARGS)

gpu-check: install
	@$(BIN)/python benchmarks/gpu_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
