PYTHON ?= python3
VENV ?= .venv
LOWEST_VENV ?= .venv-lowest
SANITIZER ?= compute-sanitizer
PYTEST_FLAGS ?=

BIN := $(VENV)/bin
# Each of these files records that an installation is done.
PRODUCT := $(VENV)/.installed
DEV_TOOLS := $(VENV)/.dev-installed
LOWEST := $(LOWEST_VENV)/.installed

# PyPI's Linux build of torch brings 3 GB of CUDA libraries. Without a GPU, PyTorch's own CPU build
# is tried first.
CPU_TORCH := torch==2.13.0+cpu --extra-index-url https://download.pytorch.org/whl/cpu

CORE_TESTS := tests/test_compat.py tests/io tests/registration/test_align_rows.py \
	tests/registration/test_align_scans.py tests/kernels/test_compilation.py

.PHONY: demo test test-lowest test-gpu lint install

demo: $(PRODUCT)
	$(BIN)/regcli align sample_data/src.ply sample_data/tgt.ply
	@echo "The truth:" && cat sample_data/truth.txt

test: $(DEV_TOOLS)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(PYTEST_FLAGS)

test-lowest: $(LOWEST)
	$(LOWEST_VENV)/bin/python -m pytest -n 2 --dist worksteal -m "not gpu" $(CORE_TESTS)

test-gpu: $(DEV_TOOLS)
	$(BIN)/python -m regcli doctor --device cuda
	$(BIN)/python -m pytest -m "gpu and not whole_gpu" -n auto --dist worksteal
	$(BIN)/python -m pytest -m whole_gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --error-exitcode 1 $(BIN)/python -m pytest -m kernel --sanitized

lint: $(DEV_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(DEV_TOOLS)

$(PRODUCT): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet --retries 0 --timeout 20 --no-deps $(CPU_TORCH) 2>/dev/null \
		|| echo "The CPU build of torch is not to be had, so PyPI's larger one is used."; \
	fi
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q regcli kernels
	touch $@

$(DEV_TOOLS): $(PRODUCT)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(LOWEST): pyproject.toml .ci/lowest_versions.py
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	$(PYTHON) .ci/lowest_versions.py > $(LOWEST_VENV)/lowest.txt
	$(LOWEST_VENV)/bin/pip install --quiet --no-compile -r $(LOWEST_VENV)/lowest.txt pytest pytest-xdist hypothesis
	$(LOWEST_VENV)/bin/pip install --quiet --no-deps --editable .
	touch $@
