PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-fast pytest lint

demo: .venv/installed
	$(BIN)/fedleaf demo

test: .venv/installed
	$(MAKE) --jobs 2 lint pytest

test-fast: .venv/installed
	$(PYTEST) -m "not slow"

pytest: .venv/installed
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
ifdef CPU
	$(BIN)/pip install --quiet torch torchvision --index-url https://download.pytorch.org/whl/cpu
else
	@[ "$$(uname)" != Linux ] || echo "On Linux, PyTorch brings 4 GB of CUDA. Without an NVIDIA GPU, stop and add CPU=1."
endif
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
