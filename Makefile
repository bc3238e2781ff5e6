PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
RANKS ?= 2
ARGS ?=
BIN := $(VENV)/bin

.PHONY: run test test-vllm memcheck lint format

run: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" launch/one_node.sh $(RANKS) $(ARGS)

test: $(VENV)/.test-installed
	$(BIN)/pytest -n 2 $(ARGS)

.PHONY: test-newest-triton
test-newest-triton: $(VENV)/newest-triton/.installed
	$(BIN)/pytest -n 2 tests/test_compile.py -k on_the_newest --newest-triton=$(<D) $(ARGS)

# Only what uses the GPU, as three runs side by side: see CUDA_DEVICE_MAX_CONNECTIONS in conftest.py.
.PHONY: test-gpu gpu_streams gpu_processes gpu_alone
test-gpu: $(VENV)/.test-installed
	$(MAKE) --jobs --keep-going gpu_streams gpu_processes gpu_alone

gpu_streams:
	$(BIN)/pytest -n 3 -m $@ $(ARGS)

gpu_processes gpu_alone:
	CUDA_DEVICE_MAX_CONNECTIONS=2 $(BIN)/pytest -n 6 -m $@ $(ARGS)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/pytest tests/vllm_plugin $(ARGS)

# The first run compiles, which is slow under the sanitizer.
memcheck: $(VENV)/.test-installed
	$(BIN)/python tests/memcheck.py $(ARGS)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		$(BIN)/python tests/memcheck.py $(ARGS)

lint: $(VENV)/.test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.test-installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# A CUDA build of torch brings the Triton it was built for. With a CPU build, take the oldest that
# epmoe supports.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip show --quiet triton || $(BIN)/pip install --quiet triton==3.6.0
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test-installed: $(VENV)/.installed
	$(BIN)/pip show --quiet nvidia-nvshmem-cu13 || $(BIN)/pip install --quiet nvidia-nvshmem-cu13==3.4.5
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

$(VENV)/newest-triton/.installed: $(VENV)/.test-installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) triton
	touch $@

# vLLM's MoE layers import on a CPU without most of what its wheel asks for.
$(VLLM_VENV)/.installed: pyproject.toml tests/vllm_plugin/requirements.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --requirement tests/vllm_plugin/requirements.txt --editable .
	$(VLLM_VENV)/bin/pip install --quiet --no-deps vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	touch $@
