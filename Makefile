# `make demo`, `make test` and `make lint` each install what they need into a virtual environment.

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

.PHONY: demo test lint

demo: $(VENV)/.demo-$(if $(DRIVER_CUDA),$(CUDA),cpu)
	$(BIN)/python -m cuflash demo

# The tests compile the kernels even without a GPU, and run them on an emulator that g++ builds.
test: $(VENV)/.test-$(CUDA)$(if $(FRAMEWORKS),-frameworks)
	@command -v g++ >/dev/null || { echo "The tests need g++; on Debian or Ubuntu: apt-get install g++"; exit 1; }
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) $(TESTS)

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

$(VENV)/.lint: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[lint]"
	@touch $@
