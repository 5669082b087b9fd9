PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# A file's tests share their runs, so each file goes to one worker, in conftest.py's order.
# Without cached bytecode, every process would compile plait and the tests again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INPUTS ?= $(wildcard ../shared)
RESULTS ?= runs/gpu

.PHONY: setup demo reference test test-all lint bench gpu

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/plait demo

reference: $(READY)
	$(BIN)/python docs/reference/generate_recipe.py

test: $(READY)
	$(PYTEST) -m 'not slow'

test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY='trainer scaling'` runs some. Without INPUTS, the shapes are seeded.
bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY) $(if $(INPUTS),--inputs $(INPUTS))

# Uses the Python at hand and downloads nothing, since GPU machines often have no network.
# `make gpu STAGE='step trainer'` runs some stages. TINY=1 runs them at a tiny size on the CPU.
gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu $(STAGE) --to '$(RESULTS)' $(if $(TINY),--tiny)
