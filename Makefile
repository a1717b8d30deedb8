# Each target does its own set-up: a virtual environment in .venv, and an incremental build in build/cmake.
PYTHON ?= python3
BIN := .venv/bin
BUILD := build/cmake
ENVIRONMENT := .venv/.installed
# Only its headers are used, so it stays out of the requirements, which would bring its dependencies. Its
# cutlass_cppgen is deleted: Inductor may import that, and importing it writes a database to the current folder.
CUTLASS := nvidia-cutlass==4.2.0.0
# The tests of postlude.formats load a few Python files of these, to pack and decode weights as their makers do. They
# stay out of the requirements and of Python's path, since their packages would bring many dependencies.
MAKERS := auto-gptq==0.7.1 autoawq==0.2.7.post3

# CI also tests with these, the newest that Postlude is known to work with.
TORCH ?= 2.16.0
NEWEST_GCC := 16.2.0
NEWEST_CLANG := 23.1.3

# A wheel that is built by this Python is on the stable ABI, so it serves every later one too.
STABLE_PYTHON := 3.12
# 3.10 or 3.11 gives a wheel for that version alone.
WHEEL_PYTHON ?= $(STABLE_PYTHON)
# The oldest that PyTorch's own wheels run on.
GLIBC := 2.28
WHEEL_TOOLS := auditwheel==6.8.2 build==1.6.1 nanobind scikit-build-core

ARCH := $(shell uname -m)
CONDA_PLATFORM := linux-$(ARCH:x86_64=64)
OTHER_TORCH := build/torch-$(TORCH)
COMPILERS := build/gcc-$(NEWEST_GCC)-clang-$(NEWEST_CLANG)-python-$(STABLE_PYTHON)
MANYLINUX := build/manylinux-$(GLIBC)-gcc-$(NEWEST_GCC)-python-$(WHEEL_PYTHON)
STAGE := $(MANYLINUX)/stage
OLDEST_LIBRARIES := $(MANYLINUX)/tools/$(ARCH)-conda-linux-gnu/sysroot/lib64
ON_OLDEST_GLIBC := $(OLDEST_LIBRARIES)/ld-$(GLIBC).so --library-path $(OLDEST_LIBRARIES):$(MANYLINUX)/tools/lib
# The tests that meet PyTorch's private names, which differ between its versions.
TORCH_TESTS = $(patsubst %,tests/python/%.py,runtime/test_calls runtime/test_in_place \
  $(addprefix pytorch/test_,backend backend_experts backend_layers compiled_calls distributed gradients other_tracers) \
  $(addprefix tracing/test_,autograd_inside jit opinfo spellings state_torch))
# The tests that compile whole models, CUTLASS or very many kernels, start several processes, or plan the largest graphs.
SLOW_TESTS = $(patsubst %,tests/python/%.py,export/test_export_cutlass frontend/test_limits \
  $(addprefix pytorch/test_,deployment distributed gpt2 models) targets/cpu/test_cpu_decoding \
  targets/cuda/test_gpu_compiles tracing/test_opinfo)

CXX_FILES = $(shell find include src python/binding benchmarks examples tests/cpp tests/fuzz -name '*.[ch]pp' -o -name '*.c' -o -name '*.cuh')
# Kernel headers are compiled at run time and no source includes them, so clang-tidy never meets them.
TIDY_FILES ?= $(filter %.cpp,$(CXX_FILES))
TIDY_FLAGS = -std=c++20 -Iinclude -Isrc \
  -isystem $(shell $(BIN)/python -c 'import nanobind; print(nanobind.include_dir())') \
  -isystem $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

# Some machines forbid bytecode, and then every process that a test starts compiles PyTorch's sources anew.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory

# $(call need,a command that succeeds if they are there,Debian packages)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
need = @($(1)) >/dev/null 2>&1 || \
  { command -v apt-get >/dev/null && $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq -y $(2); } || \
  { echo "Could not install $(2), as Debian calls them." >&2; false; }
# As `need`, for what only some tests use. CI may skip none of them.
want = $(call need,$(1),$(2)) || { test -z "$$CI" && echo "The tests that use them will be skipped." >&2; }

has_header = echo '\#include <$(1)>' | $(CXX) -std=c++20 -E -x c++ - >/dev/null 2>&1
HAS_GTEST = $(call has_header,gtest/gtest.h)
HAS_CLI11 = $(call has_header,CLI/Version.hpp)
on_if = $(shell $(1) && echo ON || echo OFF)

# $(call install,ON or OFF for the C++ tests,and for the executable). The tests use the wheel again.
define install
rm -rf build/wheel
PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel . \
  -Cbuild-dir=$(BUILD) -Ccmake.define.POSTLUDE_TESTS=$(1) -Ccmake.define.POSTLUDE_COMMAND=$(2)
$(BIN)/pip install --quiet --no-deps --force-reinstall build/wheel/*.whl
endef

# $(call conda,a folder,conda-forge's packages)
define conda
@command -v micromamba >/dev/null || { echo "This takes compilers from conda-forge: install micromamba." >&2; false; }
rm -rf $(1)
micromamba create --quiet --yes --prefix "$(CURDIR)/$(1)" --override-channels --channel conda-forge $(2)
endef

# Unoptimised, and by clang, which takes little over half of GCC's time for that.
SANITIZED := build/sanitize
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -gline-tables-only -D_GLIBCXX_ASSERTIONS
ASAN_RUNTIME = $$(clang++ -print-runtime-dir)/libclang_rt.asan-$$(uname -m).so
WRAPPERS := $(CURDIR)/tests/stand_ins/sanitizing
WITH_SANITIZED_KERNELS = PATH="$(WRAPPERS):$$PATH" ASAN_SYMBOLIZER_PATH="$(WRAPPERS)/llvm-symbolizer" CXX= \
  POSTLUDE_CACHE_DIR=$(SANITIZED)/cache

# GPT-2's first MLP layer, on a linear layer's own weight.
LAYER := 'gelu(accum + bias, approximate="tanh")' -b KxN:F

# libFuzzer's flags, for each parser.
FUZZ ?= -max_total_time=60
# The seeds of the random graphs that run under the sanitizers.
GRAPHS ?= 0:12

.PHONY: run build wheel test test-slow test-torch compilers sanitized-build sanitize fuzz lint lint-python lint-cpp tidy format clean
.PHONY: environment tools compiler python test-tools clang-tools sanitizer-tools
.NOTPARALLEL:

run: compiler $(ENVIRONMENT)
	$(call install,OFF,OFF)
	$(BIN)/postlude run $(LAYER) --shape 128x3072x768
	$(BIN)/postlude bench $(LAYER) --shape 1024x3072x768
	$(BIN)/python examples/transformer_layer.py

build: compiler test-tools $(ENVIRONMENT)
	$(call install,$(call on_if,$(HAS_GTEST)),$(call on_if,$(HAS_CLI11)))

# An old system's C++ library lacks much of C++20, so the wheel holds its own.
# It reaches dist only once auditwheel has passed it, and it has built and run a kernel on the oldest glibc.
wheel: export PATH := $(CURDIR)/$(MANYLINUX)/tools/bin:$(PATH)
wheel: export CXX := $(ARCH)-conda-linux-gnu-g++
wheel: $(MANYLINUX)/.installed
	rm -rf $(STAGE)
	python -I -m build --no-isolation --sdist --wheel --outdir $(STAGE) -Cbuild-dir=$(MANYLINUX)/cmake \
	  -Ccmake.define.CMAKE_CXX_FLAGS= \
	  -Ccmake.define.CMAKE_MODULE_LINKER_FLAGS='-static-libstdc++ "-Wl,--version-script=$(CURDIR)/cmake/wheel.map"'
	auditwheel repair --plat manylinux_$(subst .,_,$(GLIBC))_$(ARCH) --only-plat --wheel-dir $(STAGE)/audited $(STAGE)/*.whl
	python -I -m pip install --quiet --root-user-action ignore --target $(STAGE)/site $(STAGE)/audited/*.whl
	PYTHONPATH=$(STAGE)/site POSTLUDE_CACHE_DIR=$(STAGE)/cache $(ON_OLDEST_GLIBC) $(MANYLINUX)/tools/bin/python \
	  -m postlude run $(LAYER) --shape 128x768x256
	mkdir -p dist && cp -v $(STAGE)/audited/*.whl $(STAGE)/*.tar.gz dist

test: build
	@if $(HAS_GTEST); then export POSTLUDE_CACHE_DIR=build/test-cache; \
	  $(BUILD)/postlude_tests --gtest_brief=1 && $(BUILD)/bias_gelu; fi
	$(BIN)/pytest -q -n 2 --dist worksteal tests/python $(addprefix --ignore ,$(SLOW_TESTS))
	@$(HAS_GTEST) || echo "The C++ tests were not run: they need GoogleTest." >&2

test-slow: build
	$(BIN)/pytest -q -n 2 --dist worksteal $(SLOW_TESTS)

# The wheel is the one that `build` makes, since it is not linked to PyTorch.
test-torch: build $(OTHER_TORCH)/.installed
	$(BIN)/pip --python $(OTHER_TORCH)/bin/python install --quiet --no-deps --force-reinstall build/wheel/*.whl
	$(OTHER_TORCH)/bin/pytest -q -n 2 --dist worksteal $(TORCH_TESTS)

# The newest g++ has the fewest incidental includes, so it is the one to go without a precompiled header.
# It also holds the bindings to the stable ABI.
compilers: compiler $(ENVIRONMENT) $(COMPILERS)/.installed
	$(call need,$(HAS_CLI11),libcli11-dev)
	STABLE_ABI_HEADERS=$(COMPILERS)/include/python$(STABLE_PYTHON) .ci/syntax $(COMPILERS)/bin/g++
	.ci/syntax $(COMPILERS)/bin/clang++ --precompiled
	.ci/syntax $(CXX) --precompiled

sanitized-build: compiler sanitizer-tools
	cmake -S . -B $(SANITIZED) --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER=clang++ \
	  -DCMAKE_CXX_FLAGS='$(SANITIZERS)' -DPOSTLUDE_TESTS=ON -DPOSTLUDE_COMMAND=OFF -DCMAKE_RULE_MESSAGES=OFF
	cmake --build $(SANITIZED) --parallel "$$(nproc)" --target postlude_tests postlude_cli

# Python frees little at exit, so only the C++ tests look for leaks.
sanitize: sanitized-build $(ENVIRONMENT)
	$(WITH_SANITIZED_KERNELS) $(SANITIZED)/postlude_tests --gtest_brief=1
	cmake $(SANITIZED) --log-level=WARNING -DPOSTLUDE_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
	  -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	cmake --build $(SANITIZED) --parallel "$$(nproc)" --target _core
	rm -rf $(SANITIZED)/site && mkdir $(SANITIZED)/site && cp -r python/postlude $(SANITIZED)/site
	cmake --install $(SANITIZED) --component python --prefix $(SANITIZED)/site >/dev/null
	$(WITH_SANITIZED_KERNELS) PYTHONPATH=$(SANITIZED)/site LD_PRELOAD=$(ASAN_RUNTIME) ASAN_OPTIONS=detect_leaks=0 \
	  $(BIN)/pytest -q -n 2 --capture=sys tests/python/runtime/test_sanitized.py --graphs $(GRAPHS)

# What it finds is kept in build/fuzz, and the next run goes on from there.
fuzz: compiler sanitizer-tools
	cmake -S tests/fuzz -B build/fuzz -DCMAKE_CXX_COMPILER=clang++ --log-level=WARNING
	cmake --build build/fuzz --parallel "$$(nproc)"
	cd build/fuzz && for parser in epilogue loops npy; do mkdir -p corpus/$$parser && \
	  ./fuzz_$$parser $(FUZZ) -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1 corpus/$$parser "$(CURDIR)/tests/fuzz/seeds/$$parser" || exit; done

lint: lint-python lint-cpp

lint-python: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-cpp: clang-tools tidy
	@echo clang-format && clang-format --dry-run --Werror $(CXX_FILES)

# The flags are spelled out because the build's own name a precompiled header that only GCC can read.
tidy: clang-tools $(ENVIRONMENT)
	@echo clang-tidy && printf '%s\n' $(foreach folder,$(sort $(dir $(TIDY_FILES))),'$(filter $(wildcard $(folder)*),$(TIDY_FILES))') | \
	  TIDY_FLAGS='$(TIDY_FLAGS)' xargs -P "$$(nproc)" -L 1 .ci/tidy

format: clang-tools $(ENVIRONMENT)
	@clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .

clean:
	rm -rf build dist .venv

environment: $(ENVIRONMENT)

tools: compiler python test-tools clang-tools sanitizer-tools

compiler:
	$(call need,command -v $(CXX) && command -v cmake,g++ cmake)

python:
	$(call need,$(PYTHON) -c 'import ensurepip; import sysconfig; open(sysconfig.get_config_var("INCLUDEPY") + "/Python.h")',python3-venv python3-dev)

test-tools:
	$(call want,$(HAS_GTEST) && $(HAS_CLI11) && command -v dot,libgtest-dev libcli11-dev graphviz)
	$(call want,command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 && command -v clang++,g++-aarch64-linux-gnu qemu-user clang)

clang-tools:
	$(call need,command -v clang-format && command -v clang-tidy,clang-format clang-tidy)

sanitizer-tools:
	$(call need,test -f $(ASAN_RUNTIME) && $(HAS_GTEST),clang libclang-rt-dev libgtest-dev)

$(ENVIRONMENT): requirements-dev.txt | python
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --no-deps $(CUTLASS)
	rm -rf .venv/lib/python*/site-packages/cutlass_cppgen
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/makers --only-binary :all: \
	  --python-version 3.11 --platform manylinux2014_x86_64 $(MAKERS)
	touch $@

# Inductor imports setuptools, which PyTorch 2.9 does not ask for.
$(OTHER_TORCH)/.installed: requirements-dev.txt | $(ENVIRONMENT)
	$(PYTHON) -m venv --clear --without-pip $(OTHER_TORCH)
	$(BIN)/pip --python $(OTHER_TORCH)/bin/python install --quiet --no-compile torch==$(TORCH) setuptools \
	  $$(grep -E '^(expecttest|ml_dtypes|numpy|pytest)' requirements-dev.txt)
	touch $@

$(COMPILERS)/.installed:
	$(call conda,$(COMPILERS),gxx=$(NEWEST_GCC) clangxx=$(NEWEST_CLANG) python=$(STABLE_PYTHON))
	touch $@

# conda-forge's specs file only makes GCC write this folder into the library search path of all that it links.
$(MANYLINUX)/.installed: requirements-dev.txt
	$(call conda,$(MANYLINUX)/tools,gxx_impl_$(CONDA_PLATFORM)=$(NEWEST_GCC) sysroot_$(CONDA_PLATFORM)=$(GLIBC) \
	  python=$(WHEEL_PYTHON) pip cmake ninja patchelf)
	rm $(MANYLINUX)/tools/lib/gcc/*/*/specs
	$(MANYLINUX)/tools/bin/python -I -m pip install --quiet --root-user-action ignore -c requirements-dev.txt $(WHEEL_TOOLS)
	touch $@
