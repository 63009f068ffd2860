# Each command sets up what it needs in a virtual environment of its own folder.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test lint docs bench check-nvidia clean

run: $(VENV)/.has-core
	$(BIN)/tilery run $(ARGS)

test: lint
	$(BIN)/pytest -n auto $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-test
	$(BIN)/python tests/test_targets.py

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/cpu.py $(ARGS)

# On a machine with an NVIDIA GPU. The environment needs PyTorch's CUDA build, which brings Triton.
check-nvidia: $(VENV)/.has-test
	$(BIN)/pytest -n auto --on-gpu tests/test_nvidia*.py
	$(BIN)/python benchmarks/nvidia.py

clean:
	rm -rf $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter-out core,$*),[$*])'
	touch $@
