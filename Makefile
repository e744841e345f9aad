PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: install demo test test-all lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Each demo gets a new folder, so that it replaces nothing.
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

demo: install
	$(BIN)/python -m ports.train --framework torch --out $(DEMO)/torch
	$(BIN)/python -m ports.train --framework keras --out $(DEMO)/keras
	$(BIN)/ports evaluate $(DEMO)/torch $(DEMO)/keras
	$(BIN)/ports convert $(DEMO)/keras --to torch --out $(DEMO)/keras-as-torch
	$(BIN)/ports compare $(DEMO)/keras $(DEMO)/keras-as-torch
	$(BIN)/ports report $(DEMO)/torch $(DEMO)/keras --out $(DEMO)/report.html

# Many tests start Python anew, which is quicker with the bytecode in place.
PYTEST := $(BIN)/python -m compileall -q ports keras_ref torch_impl && \
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test: install
	$(PYTEST) -m 'not slow' --hypothesis-profile=quick

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
