PYTHON ?= python3
BIN := .venv/bin
# Goes before every command that starts Ray or a process group, for example to fence it in.
RUN ?=

.PHONY: install demo test test-slow test-gpu lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.test-tools: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[test]'
	$(BIN)/python -m tests.support.download
	touch $@

demo: install
	$(RUN) $(BIN)/elastic demo

lint: .venv/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/.test-tools
	$(RUN) $(BIN)/python -m pytest

test-slow: .venv/.test-tools
	$(RUN) $(BIN)/python -m pytest -m slow

test-gpu: .venv/.test-tools
	$(RUN) $(BIN)/python -m pytest -m gpu

bench: install
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks.compare --setup
	$(RUN) $(BIN)/python -m benchmarks.compare $(ARGS)
