PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# A file's tests share their runs, so each file goes to one worker.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
INPUTS ?= $(wildcard ../shared)

.PHONY: setup demo reference test test-all lint bench gpu

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/plait demo

reference: $(READY)
	$(BIN)/python docs/reference.py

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
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	PATH="$$PATH:$(abspath $(VENV))/rclone/bin" $(BIN)/python -m benchmarks $(ONLY) $(if $(INPUTS),--inputs $(INPUTS))

# Uses the Python at hand and downloads nothing, since GPU machines often have no network.
gpu: FROM_SOURCE = PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
gpu:
	$(FROM_SOURCE) -m pytest --numprocesses 4 --dist loadgroup tests/runtime/test_cuda.py
	$(FROM_SOURCE) -m benchmarks.versus_trainer --model qwen --device cuda --ranks 1 --precision bf16 \
		--steps 2 --repeats 1 --plait compile=false compile=true
