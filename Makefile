PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs wheel bench bench-peers

# Torch is pinned for development only, so that every checkout tests the same build.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

docs: .venv/installed
	$(BIN)/mkdocs build --strict

wheel: .venv/installed
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

bench: .venv/installed
	$(BIN)/python benchmarks/distributions.py
	$(BIN)/python benchmarks/simulation.py
	$(BIN)/python benchmarks/distillation.py
	$(BIN)/python benchmarks/uncertainty.py
	$(BIN)/python benchmarks/generators.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/trials.py

# Hours long. DATA is the folder that docs/benchmarks.md describes.
bench-peers: .venv/installed build/peers
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/paper.py
	$(BIN)/python benchmarks/guides.py $(DATA)
	$(BIN)/python benchmarks/posterior.py $(DATA) --peer-python build/peers/bin/python
	$(BIN)/python benchmarks/amortized.py $(DATA)
	$(BIN)/python benchmarks/simulators_sbi.py $(DATA) build/sbi
	$(BIN)/python benchmarks/simulators.py $(DATA)
	$(BIN)/python benchmarks/tables.py $(DATA)

# NumPyro and PyMC pin other versions than the package's own environment has.
build/peers:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet numpyro nutpie pymc
