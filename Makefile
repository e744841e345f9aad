PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: install demo test lint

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

test: install
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
