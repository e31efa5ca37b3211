PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: run test lint generate bench bench-store bench-pipelines demo

run: $(VENV)/.server
	$(BIN)/opserve serve $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

generate: $(VENV)/.dev
	$(BIN)/python -m tools.generate

bench: $(VENV)/.server
	$(BIN)/python -m benchmarks.kernels $(ARGS)

bench-store: $(VENV)/.server
	$(BIN)/python -m benchmarks.store

bench-pipelines: $(VENV)/.server
	$(BIN)/python -m benchmarks.pipelines

demo: $(VENV)/.demo
	$(BIN)/python -m examples.nearest_sentence
	$(BIN)/python -m examples.semantic_search

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.server: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@
