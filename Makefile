PYTHON ?= python3
PYTHON310 ?= python3.10
BIN := .venv/bin
FLOORS := .venv-floors
ONNX_TESTS := onnx or reference.md
INSTALL_OLDEST := $(FLOORS)/bin/uv pip install -q --python $(FLOORS) --resolution lowest-direct

.PHONY: demo test floors

demo: .venv/.demo-installed
	$(BIN)/capsie demo

test: .venv/.test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# The tests on the oldest Python, with the oldest release of each package that pyproject.toml allows.
# The onnx extra raises the floor of torch, so it is installed after the other tests have run.
floors:
	$(PYTHON310) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/pip install -q uv
	$(INSTALL_OLDEST) -e ".[test]"
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest -q -k "not ($(ONNX_TESTS))"
	$(INSTALL_OLDEST) -e ".[test,onnx]"
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest -q -k "$(ONNX_TESTS)"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[train]"
	touch $@

.venv/.test-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.demo-installed
