PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SANITIZER ?= compute-sanitizer
READY := $(VENV)/.installed

# PyPI's Linux build of torch brings 3 GB of CUDA libraries. Without a GPU, PyTorch's own CPU build is tried first.
CPU_TORCH := torch==2.13.0+cpu --extra-index-url https://download.pytorch.org/whl/cpu

.PHONY: demo test test-gpu lint install

demo: $(READY)
	$(BIN)/regcli align sample_data/src.ply sample_data/tgt.ply
	@echo "The truth:" && cat sample_data/truth.txt

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-gpu: $(READY)
	$(BIN)/python -m regcli doctor --device cuda
	$(BIN)/python -m pytest -m "gpu and not whole_gpu" -n auto --dist worksteal
	$(BIN)/python -m pytest -m whole_gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --error-exitcode 1 $(BIN)/python -m pytest -m kernel --sanitized

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet --retries 0 --timeout 20 --no-deps $(CPU_TORCH) 2>/dev/null \
		|| echo "The CPU build of torch is not to be had, so PyPI's larger one is used."; \
	fi
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q regcli kernels
	touch $@
