PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
VERL_VENV ?= .venv-verl
GPU_VENV ?= .venv-gpu
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q
# Two workers, each with its own Redis and Ray. They take files in the order of tests/conftest.py.
# A worker that has hung is not replaced, since its replacement would be given the same test.
WORKERS := -n 2 --max-worker-restart 0
BY_FILE := $(WORKERS) --dist loadfile --no-loadscope-reorder
# vLLM's wheel needs an NVIDIA GPU. It brings its own torch, so the pins for the CPU do not apply.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)

.PHONY: bench bytecode check-vllm demo docs test test-fast test-gpu test-model test-system test-verl test-vllm lint wheels

demo: $(VENV)/.demo
	@test -e runs/demo/run.yaml || $(BIN)/rollstream init runs/demo >/dev/null
	@PATH="$(abspath $(BIN)):$$PATH" rollstream run runs/demo/run.yaml dir=data
	@echo "(To have the rollstream command, first type: source $(BIN)/activate)"

test: bytecode
	$(PYTEST) $(BY_FILE) -m "not model and not system and not vllm and not verl and not gpu"

test-fast: bytecode
	$(PYTEST) -m "not slow and not model and not system and not vllm and not verl and not gpu"

test-model: bytecode
	$(PYTEST) $(BY_FILE) -m "model and not vllm"

# Only the files that have such tests, since others import packages that this environment lacks. It has release 2 of mcp,
# and the main one release 1, so the tests of MCP servers run in both.
test-vllm: $(VLLM_VENV)/.vllm
	$(VLLM_VENV)/bin/python -m pytest -q $(BY_FILE) -m vllm $$(grep -rl --include='test_*.py' 'mark\.vllm' tests | sort)
	$(VLLM_VENV)/bin/python -m pytest -q $(BY_FILE) tests/integrations/mcp

# verl runs in an environment of its own, and the run that it joins in the main one.
test-verl: bytecode $(VERL_VENV)/.verl
	ROLLSTREAM_TEST_PYTHON=$(abspath $(BIN))/python $(VERL_VENV)/bin/python -m pytest -q $(BY_FILE) -m verl tests/integrations/verl

# GPU_PYTHON names an interpreter that has the packages already. These tests need no Ray.
test-gpu: $(if $(GPU_PYTHON),,$(GPU_VENV)/.gpu)
	$(or $(GPU_PYTHON),$(GPU_VENV)/bin/python) -m pytest -q -rs -m gpu tests/gpu

check-vllm: $(VENV)/.dev
	$(BIN)/python .ci/vllm/check-newest

# The tests of containers, drills and frozen stacks are one xdist group, so that no two of them run at once.
test-system: bytecode
	$(PYTEST) $(WORKERS) --dist loadgroup -m system -rs

# The tests start hundreds of processes, and where PYTHONDONTWRITEBYTECODE is set each would compile the source again.
bytecode: $(VENV)/.dev
	@$(BIN)/python -m compileall -q src/rollstream producers scheduler runners pipeline

# For building the image where no index can be reached: WHEELS=docker/wheels/offline. redis-py needs async-timeout
# on Python 3.11.2, which is Debian 12's.
wheels: $(VENV)/.dev
	$(BIN)/python -m pip download -q -c constraints.txt -d docker/wheels/offline . async-timeout setuptools

bench: bytecode $(VLLM_VENV)/.vllm
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python docs/generate.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python .ci/check-structure

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rollstream needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV); this takes a few minutes, once."
	$(BIN)/python -m pip install -q $(if $(GPU),-e ".[vllm]",-c constraints.txt -e ".[transformers]")
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	@touch $@

$(GPU_VENV)/.gpu: pyproject.toml
	@test -n "$(GPU)" || { echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install -q -e ".[vllm]" pytest pytest-asyncio pytest-timeout
	@touch $@

$(VLLM_VENV)/.vllm: pyproject.toml .ci/vllm/requirements.txt .ci/vllm/make-venv
	PYTHON=$(PYTHON) .ci/vllm/make-venv $(VLLM_VENV)
	@touch $@

$(VERL_VENV)/.verl: pyproject.toml .ci/verl/requirements.txt .ci/verl/make-venv
	PYTHON=$(PYTHON) .ci/verl/make-venv $(VERL_VENV)
	@touch $@
