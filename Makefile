# Python 3.14 if it is installed, or else a later one. Outside the project, pyenv ignores .python-version.
PRINT_EXECUTABLE := -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null
PYTHON ?= $(shell python3.14 $(PRINT_EXECUTABLE) || (cd / && python3 $(PRINT_EXECUTABLE) || python3.15 $(PRINT_EXECUTABLE)))
BIN := .venv/bin
INSTALLER := $(BIN)/pip

.PHONY: install demo test lint

install: .venv/.dev-installed

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.14 or later is not on PATH: install it, or set PYTHON)) -m venv .venv

.venv/.runtime-installed: pyproject.toml | $(BIN)/pip
	$(INSTALLER) install --quiet --editable .
	touch $@

.venv/.dev-installed: pyproject.toml | $(BIN)/pip
	$(INSTALLER) install --quiet --editable ".[dev]"
	touch .venv/.runtime-installed $@

demo: .venv/.runtime-installed
	$(BIN)/seqaudit demo

# In collection order, each process sets up the fixtures of a test package only once.
test: install
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
