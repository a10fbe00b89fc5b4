PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

PACKAGES := core flight_recorder profiler sanitizer tui
REQUIREMENTS := $(wildcard tests/requirements/*.txt)
NATIVE := $(shell find native -name '*.cpp' -o -name '*.c' -o -name '*.h')
CXX_FILES := $(NATIVE) $(shell find tests benchmarks -name '*.cpp' -o -name '*.h')

.PHONY: install demo test lint format bench

install: $(VENV)/.installed

demo: install
	rankscope demo

test: install
	pytest

lint: install
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	@# The checkers need the installed shape, in which the packages lie inside rankscope.
	rm -rf build/shape && mkdir -p build/shape
	cp -Rs $(CURDIR)/rankscope build/shape/
	cp -Rs $(addprefix $(CURDIR)/,$(PACKAGES)) build/shape/rankscope/
	cp -Rs $(CURDIR)/native/stubs build/shape/rankscope/_native
	cd build/shape && mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p rankscope
	cd build/shape && lint-imports --no-cache --config ../../pyproject.toml

format: install
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CXX_FILES)

bench: install
	for benchmark in benchmarks/bench_*.py; do python $$benchmark || exit 1; done

$(VENV)/.requirements: $(REQUIREMENTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(addprefix -r ,$(REQUIREMENTS))
	touch $@

$(VENV)/.installed: $(VENV)/.requirements pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable . \
		--config-settings=cmake.define.RANKSCOPE_WERROR=ON
	touch $@
