PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
MODELS_VENV ?= .venv-models
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: run test test-thorough test-all test-cluster test-image test-export test-real-models test-cuda fuzz soak lint generate bench bench-kernels bench-requests bench-small-requests bench-python-models bench-store bench-pipelines bench-load bench-embeddings bench-search bench-tables bench-cluster bench-cuda demo

run: $(VENV)/.server
	$(BIN)/opserve serve $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m 'not (thorough or cuda)' $(ARGS)

test-thorough: $(VENV)/.dev
	$(PYTEST) -m 'thorough and not (exhaustive or cuda)' $(ARGS)

test-all: test test-thorough
	$(PYTEST) -m 'exhaustive and not cuda' $(ARGS)

test-cluster: $(VENV)/.dev
	$(BIN)/python -m tools.isolated $(BIN)/pytest tests/cluster $(ARGS)

test-image: $(VENV)/.dev
	$(BIN)/pytest tests/image/test_image.py

test-export: $(MODELS_VENV)/.libraries
	$(MODELS_VENV)/bin/pytest --numprocesses auto tests/real_models -m 'not large' $(ARGS)

test-real-models: $(MODELS_VENV)/.libraries
	$(MODELS_VENV)/bin/pytest tests/real_models/test_real_models.py $(ARGS)

# The check makes these fail without a GPU, rather than skip. PyTorch pins NVIDIA's libraries, so it has its own venv.
install_cuda = $(PYTHON) -m venv $(1) && $(1)/bin/python tools/install_cuda.py dev \
	&& $(1)/bin/opserve check --backend cuda is_empty && $(1)/bin/opserve check --backend ort-cuda is_empty

test-cuda:
	$(call install_cuda,.venv-cuda)
	.venv-cuda/bin/pytest -m cuda $(ARGS)

bench-cuda:
	$(call install_cuda,.venv-bench-cuda)
	.venv-bench-cuda/bin/pip install --quiet --constraint constraints.txt -r benchmarks/requirements-cuda.txt
	.venv-bench-cuda/bin/python -m benchmarks.cuda $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzzing.run $(or $(ARGS),100000)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.operations.soak $(or $(ARGS),600)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

generate: $(VENV)/.dev
	$(BIN)/python -m tools.generate

bench: bench-kernels bench-requests bench-small-requests

bench-kernels bench-requests bench-load bench-embeddings bench-search: bench-%: $(BENCH_VENV)/.peers
	$(BENCH_VENV)/bin/python -m benchmarks.$* $(ARGS)

bench-small-requests bench-python-models bench-tables: bench-%: $(VENV)/.dev
	$(BIN)/python -m benchmarks.$(subst -,_,$*)

bench-store bench-pipelines: bench-%: $(VENV)/.server
	$(BIN)/python -m benchmarks.$*

bench-cluster: $(VENV)/.dev
	$(BIN)/python -m tools.isolated $(BIN)/python -m benchmarks.cluster $(ARGS)

# The reranker is exported with PyTorch.
demo: $(MODELS_VENV)/.libraries
	$(MODELS_VENV)/bin/python -m examples.nearest_sentence
	$(MODELS_VENV)/bin/python -m examples.semantic_search

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.server: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@

$(BENCH_VENV)/.peers: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[export]' -r benchmarks/requirements.txt
	touch $@

$(MODELS_VENV)/.libraries: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(MODELS_VENV)
	$(MODELS_VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[export,parquet]' torch==2.13.0 pytest pytest-xdist
	touch $@
