# Each target does its own set-up: a virtual environment in .venv, and an incremental build in build/cmake.
PYTHON ?= python3
BIN := .venv/bin
BUILD := build/cmake
ENVIRONMENT := .venv/.installed
# Only its headers are used, so it stays out of the requirements, which would bring its dependencies.
CUTLASS := nvidia-cutlass==4.2.0.0

CXX_FILES = $(shell find include src python/binding examples tests/cpp tests/fuzz -name '*.[ch]pp' -o -name '*.c' -o -name '*.cuh')
# Kernel headers are compiled at run time and no source includes them, so clang-tidy never meets them.
TIDY_FILES ?= $(filter %.cpp,$(CXX_FILES))
TIDY_FLAGS = -std=c++20 -Iinclude -Isrc \
  -isystem $(shell $(BIN)/python -c 'import nanobind; print(nanobind.include_dir())') \
  -isystem $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

# $(call need,a command that succeeds if they are there,Debian packages)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
need = @($(1)) >/dev/null 2>&1 || { $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq -y $(2); }

# $(call install,ON or OFF for the C++ tests and the executable). Going through pip tests the packaging too.
install = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --no-deps . \
  -Cbuild-dir=$(BUILD) -Ccmake.define.POSTLUDE_TESTS=$(1) -Ccmake.define.POSTLUDE_COMMAND=$(1)

# GPT-2's first MLP layer, on a linear layer's own weight.
LAYER := 'gelu(accum + bias, approximate="tanh")' -b KxN:F

# libFuzzer's flags, for each parser.
FUZZ ?= -max_total_time=60

.PHONY: run test build fuzz lint tidy format clean compiler clang-tools
.NOTPARALLEL:

run: compiler $(ENVIRONMENT)
	$(call install,OFF)
	$(BIN)/postlude run $(LAYER) --shape 128x3072x768
	$(BIN)/postlude bench $(LAYER) --shape 1024x3072x768
	$(BIN)/python examples/transformer_layer.py

build: compiler $(ENVIRONMENT)
	$(call need,echo '#include <gtest/gtest.h>' | $(CXX) -E -x c++ -,libgtest-dev)
	$(call need,echo '#include <CLI/Version.hpp>' | $(CXX) -E -x c++ - && command -v dot,libcli11-dev graphviz)
	$(call install,ON)

test: build
	$(call need,command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 && command -v clang++,g++-aarch64-linux-gnu qemu-user clang)
	POSTLUDE_CACHE_DIR=build/test-cache $(BUILD)/postlude_tests --gtest_brief=1
	POSTLUDE_CACHE_DIR=build/test-cache $(BUILD)/bias_gelu
	$(BIN)/pytest -q -n 2 tests/python

# What it finds is kept in build/fuzz, and the next run goes on from there.
fuzz: compiler
	$(call need,test -f "$$(clang++ -print-runtime-dir)"/libclang_rt.fuzzer-$$(uname -m).a,clang libclang-rt-dev)
	cmake -S tests/fuzz -B build/fuzz -DCMAKE_CXX_COMPILER=clang++ --log-level=WARNING
	cmake --build build/fuzz --parallel "$$(nproc)"
	cd build/fuzz && for parser in epilogue loops npy; do mkdir -p corpus/$$parser && \
	  ./fuzz_$$parser $(FUZZ) -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1 corpus/$$parser "$(CURDIR)/tests/fuzz/seeds/$$parser" || exit; done

lint: clang-tools $(ENVIRONMENT)
	@echo clang-format && clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(MAKE) --no-print-directory tidy

# The flags are spelled out because the build's own name a precompiled header that only GCC can read.
tidy: clang-tools $(ENVIRONMENT)
	@echo clang-tidy && printf '%s\n' $(TIDY_FILES) | xargs -P "$$(nproc)" -I {} clang-tidy --quiet {} -- $(TIDY_FLAGS) -fno-caret-diagnostics

format: clang-tools $(ENVIRONMENT)
	@clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .

clean:
	rm -rf build .venv

compiler:
	$(call need,command -v $(CXX) && command -v cmake,g++ cmake)

clang-tools:
	$(call need,command -v clang-format && command -v clang-tidy,clang-format clang-tidy)

$(ENVIRONMENT): requirements-dev.txt
	$(call need,$(PYTHON) -c 'import ensurepip' && $(PYTHON)-config --includes,python3-venv python3-dev)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --no-deps $(CUTLASS)
	touch $@
