PYTHON ?= python3
BIN := .venv/bin
# Goes before every command that starts Ray or a process group, for example to fence it in.
RUN ?=
INSTALL := $(BIN)/pip install --quiet

.PHONY: install demo test test-slow test-gpu test-versions lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -c constraints.txt torch
	$(INSTALL) -c constraints.txt -e .
	touch $@

.venv/.test-tools: .venv/.installed
	$(INSTALL) -c constraints.txt -e '.[lint,test]'
	touch $@

demo: install
	$(RUN) $(BIN)/elastic demo

lint: .venv/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# A file's tests stay in one process, since they share its fixtures. TEST_JOBS=0 runs all in one.
TEST_JOBS ?= 2
# These start first, so that the processes end together.
LONG_TESTS := tests/commands/ tests/ray_backend/ tests/jobs/ tests/faults/ tests/step/ tests/state/
SHORT_TESTS := $(filter-out $(LONG_TESTS),$(dir $(wildcard tests/*/.)) $(wildcard tests/test_*.py))

test: .venv/.test-tools
	$(RUN) $(BIN)/python -m pytest -n $(TEST_JOBS) --dist loadfile --no-loadscope-reorder \
		$(LONG_TESTS) $(SHORT_TESTS)

test-slow: .venv/.test-tools
	$(BIN)/python -m tests.support.download
	$(RUN) $(BIN)/python -m pytest -m slow

# It installs nothing, so that it runs offline: GPU_PYTHON needs torch's CUDA build, the other
# dependencies, pytest and pytest-timeout. DEVICE=cpu rehearses without a GPU.
GPU_PYTHON ?= $(if $(wildcard .venv/.test-tools),$(BIN)/python,$(PYTHON))
DEVICE ?= cuda
REPORTS ?= build/gpu
GPU_PART_1 := tests/gpu/test_one_worker.py
GPU_PART_2 := tests/gpu/test_several_workers.py tests/gpu/test_kinds.py tests/comm/test_groups.py
GPU_PART_3 := tests/gpu/test_aborts.py

test-gpu:
	$(MAKE) --keep-going --jobs=1 test-gpu-1 test-gpu-2 test-gpu-3

# No test starts after 7 minutes of a part.
test-gpu-%:
	TEST_DEVICE=$(DEVICE) TEST_REPORT=$(REPORTS)/part-$*.md $(RUN) $(GPU_PYTHON) -m pytest \
		-m gpu --session-timeout=420 $(or $(GPU_PART_$*),$(error The parts are 1, 2 and 3)) $(ARGS)

# With torch's CUDA builds, which take gigabytes but need no GPU.
test-versions:
	$(MAKE) --keep-going --jobs=1 test-versions-oldest test-versions-newest

test-versions-%: .venv-%/.test-tools
	$(RUN) .venv-$*/bin/python -m pytest $(ARGS)

.PRECIOUS: .venv-%/.test-tools
.venv-%/.test-tools: pyproject.toml versions/%.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -c versions/$*.txt -e '.[test]'
	touch $@

bench: install
	$(INSTALL) -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks.compare --setup
	$(RUN) $(BIN)/python -m benchmarks.compare $(ARGS)
