PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

# Torch is pinned for development only, so that every checkout tests the same build.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --quiet
	$(BIN)/pytest --quiet --numprocesses 2

bench: .venv/installed
	$(BIN)/python benchmarks/distributions.py
	$(BIN)/python benchmarks/simulation.py
	$(BIN)/python benchmarks/distillation.py
	$(BIN)/python benchmarks/uncertainty.py
