PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Hundreds of test processes would each compile rankscope anew.
unexport PYTHONDONTWRITEBYTECODE

# Two workers for each core, since many tests wait for a job. A file stays on one worker, so its
# recordings are made once.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(2 * os.cpu_count(), 12))')
PYTEST = pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

REQUIREMENTS := $(wildcard tests/requirements/*.txt)
NATIVE := $(shell find native -name '*.cpp' -o -name '*.c' -o -name '*.h')
CXX_FILES := $(NATIVE) $(shell find tests benchmarks -name '*.cpp' -o -name '*.h')

.PHONY: install demo test test-full test-install test-frameworks test-matrix test-gpu soak fuzz lint format bench

install: $(VENV)/.installed

demo: install
	rankscope demo

test: install
	$(PYTEST) -m 'not full'

test-full: install
	TESTS_FULL=1 $(PYTEST)

test-install: install
	tests/matrix/install

test-frameworks: install
	python -m pip install --quiet -r tests/adoption/requirements.txt
	pytest tests/adoption tests/summary/test_planted_slowdowns.py

test-matrix:
	tests/matrix/run

test-gpu:
	PYTHON=$(PYTHON) tests/hardware/run $(ARGS)

soak: install
	python tests/harm/soak.py --minutes 30

fuzz: install
	tests/fuzz/run

lint: install
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	mypy
	lint-imports

format: install
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CXX_FILES)

bench: install build/hta/.installed
	export HTA_PYTHON=$(CURDIR)/build/hta/bin/python; \
	for benchmark in benchmarks/bench_*.py; do python $$benchmark || exit 1; done

# In an environment of its own, since it brings pandas and Jupyter.
build/hta/.installed:
	$(PYTHON) -m venv build/hta
	build/hta/bin/python -m pip install --quiet HolisticTraceAnalysis==0.5.0 'pandas<3'
	touch $@

$(VENV)/.requirements: $(REQUIREMENTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(addprefix -r ,$(REQUIREMENTS))
	touch $@

$(VENV)/.installed: $(VENV)/.requirements pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable . \
		--config-settings=cmake.define.RANKSCOPE_WERROR=ON
	touch $@
