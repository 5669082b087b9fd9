PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# A file's tests share their runs, so each file goes to one worker.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
STRATEGIES := --plait strategy=monolithic strategy=orchmllm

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

bench: $(READY)
	$(BIN)/python -m benchmarks.balance
	$(BIN)/python -m benchmarks.versus_trainer $(STRATEGIES)
	$(BIN)/python -m benchmarks.versus_trainer $(STRATEGIES) --lora
	$(BIN)/python -m benchmarks.ablation
	$(BIN)/python -m benchmarks.rehearse
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.bubbles
	$(BIN)/python -m benchmarks.pipelines
	$(BIN)/python -m benchmarks.strategies
	$(BIN)/python -m benchmarks.compiling
	$(BIN)/python -m benchmarks.predictions
	$(BIN)/python -m benchmarks.optimality
	$(BIN)/python -m benchmarks.comparison
	$(BIN)/python -m benchmarks.paper_ablations
	$(BIN)/python -m benchmarks.preprocessing
	$(BIN)/python -m benchmarks.many_shards
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.nodes
	$(BIN)/python -m benchmarks.own_loop
	$(BIN)/python -m benchmarks.recording
	$(BIN)/python -m benchmarks.breakdown
	$(BIN)/python -m benchmarks.scaling

# Uses the Python at hand and downloads nothing, since GPU machines often have no network.
gpu:
	PYTHONPATH=src $(PYTHON) -m pytest tests/runtime/test_cuda.py
	PYTHONPATH=src $(PYTHON) -m benchmarks.versus_trainer --model qwen --device cuda --ranks 1 --precision bf16 \
		--steps 3 --repeats 1 --plait compile=false compile=true
