# Each target installs what it needs into .venv.
# Options go in ARGS: make demo ARGS="--sparsity 0.9", make test ARGS="-k hopper".

PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
OLDEST := $(shell sed -n 's/^ *"diffusers>=\([0-9.]*\)".*/\1/p' pyproject.toml)
OLDEST_PATH := $(VENV)/diffusers-$(OLDEST)
# The tests install these exact versions, so that no upstream release can break them.
CONSTRAINTS ?= tests/constraints.txt
PINNED := $(addprefix --constraint ,$(CONSTRAINTS))
TORCH ?= 2.13.0
TORCH_PATH := $(VENV)/torch-$(TORCH)
# Pytest's plugins are named, because the venv's packages declare some that their other versions lack.
PYTEST_ALONE := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -p timeout -p xdist -n $(WORKERS)
BINDING_TESTS := $(patsubst %,tests/processors/test_%.py,binding diffusers stock_processors steps compile setup_order) \
	tests/runtime/test_step_iterator.py tests/test_stored.py tests/test_internals.py
TORCH_TESTS := $(BINDING_TESTS) tests/processors/test_compile_families.py tests/recipes tests/caching \
	--ignore tests/caching/test_sampler_matrix.py

.PHONY: demo test test-matrix test-oldest test-torch test-latest test-engines pin

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not matrix" $(ARGS)

# The other GPUs, formats, backends and model families.
test-matrix: $(VENV)/test.installed
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m matrix $(ARGS)

# The oldest diffusers that we declare shadows the venv's, so torch is installed once.
test-oldest: $(OLDEST_PATH).installed
	PYTHONPATH=$(OLDEST_PATH) $(BIN)/python -c "import diffusers; assert diffusers.__version__.startswith('$(OLDEST)')"
	PYTHONPATH=$(OLDEST_PATH) $(PYTEST_ALONE) $(BINDING_TESTS) $(ARGS)

# Any torch shadows the venv's in the same way: make test-torch TORCH=2.9.0
test-torch: $(TORCH_PATH).installed
	PYTHONPATH=$(TORCH_PATH) $(BIN)/python -c "import torch; assert torch.__version__.startswith('$(TORCH)')"
	PYTHONPATH=$(TORCH_PATH) $(PYTEST_ALONE) $(TORCH_TESTS) $(ARGS)

# The plug-ins in the serving engines' own code, on a CPU. Each engine shadows the venv in a process of its own.
test-engines: $(VENV)/engine-sglang.installed $(VENV)/engine-vllm-omni.installed
	set -e; for engine in sglang vllm-omni; do \
		export PYTHONPATH=$(VENV)/engine-$$engine; \
		$(BIN)/python -c "import importlib.metadata as x; print('$$engine', x.version('$$engine'))"; \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -p timeout tests/integrations/serving/test_engines.py $(ARGS); \
	done

# The newest release of every dependency, in a new environment each time.
test-latest:
	rm -rf $(VENV)-latest
	$(MAKE) test VENV=$(VENV)-latest CONSTRAINTS=

# Moves the pinned versions to the newest releases.
pin: | $(BIN)/pip
	$(BIN)/pip install uv
	$(BIN)/uv pip compile pyproject.toml --extra test --upgrade --universal --python-version 3.10 \
		--no-annotate --no-header --quiet --output-file $(CONSTRAINTS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[demo]"
	touch $@

# Without a GPU the tests still run Triton's interpreter and NVRTC. CUDA builds of torch bring both; CPU builds do not.
$(VENV)/test.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install $(PINNED) --editable ".[test]"
	if [ "$$(uname)" = Linux ]; then $(BIN)/pip install $(PINNED) triton nvidia-cuda-nvrtc; fi
	touch $@

# With the transformers and torchao of its time: it cannot be imported beside the newest torchao, and the newest
# transformers needs a later huggingface-hub.
$(OLDEST_PATH).installed: | $(VENV)/test.installed
	rm -rf $(OLDEST_PATH)
	$(BIN)/pip install --no-compile --no-deps --target $(OLDEST_PATH) "diffusers==$(OLDEST)" transformers==4.57.6 \
		torchao==0.14.1 huggingface-hub==0.36.2 tokenizers==0.22.2 httpx==0.29.0 httpcore==1.0.9
	touch $@

# With the oldest torchao that we declare: beside the newest, diffusers cannot be imported on torch 2.9.
$(TORCH_PATH).installed: | $(VENV)/test.installed
	rm -rf $(TORCH_PATH)
	$(BIN)/pip install --no-compile --no-warn-conflicts --target $(TORCH_PATH) "torch==$(TORCH)" torchao==0.17.0
	touch $@

# Without the engine's own dependencies, which include several gigabytes of CUDA packages.
$(VENV)/engine-%.installed: tests/integrations/serving/requirements-%.txt | $(VENV)/test.installed
	rm -rf $(VENV)/engine-$*
	$(BIN)/pip install --no-compile --no-deps --target $(VENV)/engine-$* --requirement $<
	touch $@
