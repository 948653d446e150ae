# Each target installs what it needs into a virtual environment.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --editable

# The newest CUDA that the driver runs, as 12 or 13. It is empty without a driver.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
CUDA ?= $(if $(filter 12,$(DRIVER_CUDA)),cuda12,cuda13)

# Each torch is built for its extra's CUDA. `make test FRAMEWORKS=` skips these large downloads, and their tests.
TORCH_cuda12 := torch==2.10.0
TORCH_cuda13 := torch==2.13.0
FRAMEWORKS ?= $(TORCH_$(CUDA)) jax flax transformers
WORKERS ?= auto
# One thread for each worker, and an allocator that keeps freed memory instead of mapping it anew for every array.
TEST_SETTINGS := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 \
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 MALLOC_TOP_PAD_=16777216
TEST_TOOLS := $(VENV)/.test-$(CUDA)$(if $(FRAMEWORKS),-frameworks)

.PHONY: demo test integration long sanitize old-nvrtc lint

demo: $(VENV)/.demo-$(if $(DRIVER_CUDA),$(CUDA),cpu)
	$(BIN)/python -m cuflash demo

# The tests compile the kernels even without a GPU, and run them on an emulator that g++ builds.
test: $(TEST_TOOLS)
	@command -v g++ >/dev/null || { echo "The tests need g++; on Debian or Ubuntu: apt-get install g++"; exit 1; }
	$(TEST_SETTINGS) $(BIN)/python -m pytest -n $(WORKERS) --ignore tests/integration $(TESTS)

integration: $(TEST_TOOLS)
	$(TEST_SETTINGS) $(BIN)/python -m pytest -n $(WORKERS) tests/integration $(TESTS)

# Over 20,000 drawn examples on a Hopper card. Tests are dealt out one by one, since each takes seconds.
long: $(TEST_TOOLS)
	$(BIN)/python -m pytest -n $(WORKERS) --dist load --maxschedchunk 1 --hypothesis-profile long \
		-k "(hopper or portable) and not portable_sm" tests/test_drawn.py

sanitize: $(TEST_TOOLS)
	$(BIN)/python tests/sanitize.py

old-nvrtc: $(VENV)/old-nvrtc/.installed
	$(VENV)/old-nvrtc/bin/python tests/old_nvrtc.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find cuda_src tests \( -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) $(if $(DRIVER_CUDA),".[$(CUDA)]",.)
	@touch $@

$(VENV)/.test-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[$(CUDA),test]" $(FRAMEWORKS)
	@touch $@

# An environment of its own, because two CuPy wheels conflict.
$(VENV)/old-nvrtc/.installed: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --editable ".[cuda12]" hypothesis "nvidia-cuda-nvrtc-cu12==12.4.*"
	@touch $@

$(VENV)/.lint: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[lint]"
	@touch $@
