PYTHON ?= python3
PYTHON310 ?= python3.10
BIN := .venv/bin
FLOORS := .venv-floors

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
# The onnx extra has a higher floor for torch, so its tests get an environment of their own.
floors: $(FLOORS)/test/.installed $(FLOORS)/dev/.installed
	OMP_NUM_THREADS=1 $(FLOORS)/test/bin/pytest -q -k "not onnx"
	OMP_NUM_THREADS=1 $(FLOORS)/dev/bin/pytest -q -k onnx

$(FLOORS)/test/.installed: ORDER := -V
$(FLOORS)/dev/.installed: ORDER := -rV

# floors.txt has one floor for each package. Without it, the newest torchvision would silently raise torch.
$(FLOORS)/%/.installed: pyproject.toml
	$(PYTHON310) -m venv --clear $(@D)
	$(@D)/bin/pip install -q uv
	grep -oE '[[:alnum:]_-]+>=[0-9.]+' $< | sort $(ORDER) | awk -F '>=' '!seen[$$1]++ {print $$1 "==" $$2 ".*"}' > $(@D)/floors.txt
	$(@D)/bin/uv pip install -q --python $(@D) --resolution lowest-direct -c $(@D)/floors.txt -e ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[train]"
	touch $@

.venv/.test-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.demo-installed
