# Each target installs what it needs into .venv. The machine needs Python and a C++20 compiler.

PYTHON ?= python3
JOBS ?= $(shell nproc)
# pip, or uv, which is faster but does not read pip's settings.
INSTALLER ?= pip

# For `make wheel`, whose compiler comes from conda-forge.
CONDA ?= $(firstword $(shell for name in micromamba mamba conda; do command -v $$name || :; done))

VENV := .venv
BUILD := build/wheel
OLDEST_VENV := build/oldest-torch
RELEASE := build/release
TOOLCHAIN := build/toolchain
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

# Without bytecode, each process that a test starts compiles torch's Python source again.
unexport PYTHONDONTWRITEBYTECODE

# Tests use the installed package. One thread a worker, so that workers do not fight for the cores.
PYTEST_WORKERS ?= $(JOBS)
PYTEST_OPTIONS := --numprocesses $(PYTEST_WORKERS) --dist worksteal --timeout 600 --quiet
PYTEST := -m pytest $(PYTEST_OPTIONS)
PYTEST_ENV := env --unset PYTHONPATH OMP_NUM_THREADS=1 \
	TORCHKEEL_ROCJPEG_DOUBLE=$(BUILD)/rocjpeg_double/librocjpeg.so.1 \
	TORCHKEEL_TOPOLOGY_DOUBLES=$(BUILD)/topology_doubles

# Tests of the kernels' arithmetic and of the benchmarks, which are the same on every torch.
ANY_TORCH_FILES := tests/*/test_*accuracy*.py tests/*/test_*oracle.py tests/*/test_*sanitizer.py \
	tests/jpeg/test_jpeg_corpus.py tests/jpeg/test_jpeg_damage.py tests/jpeg/test_jpeg_exactness.py \
	tests/cli/test_bench*.py
OLDEST_TORCH_TESTS ?= $(filter-out $(wildcard $(ANY_TORCH_FILES)), \
	$(wildcard tests/*/test_*.py tests/*/*/test_*.py))

CTEST_OPTIONS := --output-on-failure --no-tests=error --parallel $(JOBS)

# GCC 12's leak checker can misread the thread-local storage of a loaded library, and then crashes.
ASAN_ENV := ASAN_OPTIONS=intercept_tls_get_addr=0

CXX_FOLDERS := include src bindings tests examples

.PHONY: demo test test-all lint format install setup test-cpp test-kernels test-python test-speed test-oldest-torch \
	test-cpu-only test-gpu docs wheel check-release pin-api fuzz clean

demo: install
	$(VENV)/bin/torchkeel demo

test: test-python test-speed test-cpp
	@$(VENV)/bin/python tools/gpu_tests.py status

# With what is too slow for every change.
test-all: test-kernels test test-cpu-only test-oldest-torch

# Under `make --jobs`, work that can fill any number of cores gives way to the work that cannot.
test-cpp: $(VENV)/.has-build $(VENV)/.has-test
	cmake --preset sanitize
	nice cmake --build --preset sanitize
	$(ASAN_ENV) nice ctest --test-dir build/sanitize --label-exclude speed $(CTEST_OPTIONS)

test-kernels: export TORCHKEEL_TEST_EVERY_KERNEL = 1
test-kernels: test-cpp

test-speed: install
	ctest --test-dir $(BUILD) --label-regex speed $(CTEST_OPTIONS)

test-python: install $(VENV)/.has-test
	$(PYTEST_ENV) $(VENV)/bin/python $(PYTEST)

# Writes tests/gpu_record.json. With TORCHKEEL_BACKEND set, it adds a run of that back end.
GPU_TESTS ?=
test-gpu: install $(VENV)/.has-test
	$(PYTEST_ENV) $(VENV)/bin/python tools/gpu_tests.py run $(PYTEST_OPTIONS) $(GPU_TESTS)

# The very wheel that was built against the newest torch.
test-oldest-torch: install $(OLDEST_VENV)/.has-oldest-torch
	$(call install_wheel,$(OLDEST_VENV))
	$(PYTEST_ENV) $(OLDEST_VENV)/bin/python $(PYTEST) -m 'not builds and not any_torch' $(OLDEST_TORCH_TESTS)

test-cpu-only: install $(VENV)/.has-test
	$(VENV)/bin/python -m pytest --quiet -m builds tests/packaging/test_cpu_only_build.py

lint: install $(VENV)/.has-lint
	find $(CXX_FOLDERS) -regex '.*\.\(cpp\|h\|cuh\)' | xargs clang-format --dry-run --Werror
	ruff format --check
	ruff check
	mypy
	nice python .ci/tidy.py $(BUILD) --jobs $(JOBS)

# The manual as a site, in build/site. A broken link fails it.
docs: $(VENV)/.has-docs
	mkdocs build --strict

# Needs CMake, and clang with libFuzzer, but no torch. The corpus grows from run to run.
FUZZ_SECONDS ?= 60
fuzz:
	cmake -B build/fuzz -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None -DKEEL_BUILD_TESTS=ON \
		-DKEEL_BUILD_TORCH=OFF -DKEEL_CUDA=OFF
	cmake --build build/fuzz --target jpeg_fuzzer
	cd build/fuzz && ./jpeg_fuzzer corpus -max_total_time=$(FUZZ_SECONDS) -max_len=2048 -timeout=10

format: $(VENV)/.has-lint
	find $(CXX_FOLDERS) -regex '.*\.\(cpp\|h\|cuh\)' | xargs clang-format -i
	ruff check --select I --fix
	ruff format

# The build folder lasts, so this is incremental, and clang-tidy and test-cpu-only use it too.
install: $(VENV)/.has-build
	rm -rf $(BUILD)/dist
	$(VENV)/bin/python -m pip wheel . --verbose --no-deps --no-build-isolation --wheel-dir $(BUILD)/dist \
		-C build-dir=$(BUILD) -C build.targets=torchkeel -C build.targets=rocjpeg_double \
		-C build.targets=topology_doubles -C build.targets=cached_query_benchmark \
		-C cmake.define.KEEL_BUILD_TESTS=ON -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(call install_wheel,$(VENV))

# Always with pip's CUDA headers, so that the wheel does not depend on this machine's toolkit.
wheel: $(VENV)/.has-build $(VENV)/.has-release $(TOOLCHAIN)/.is-complete
	rm -rf dist $(RELEASE)/dist
	$(VENV)/bin/python -m build --no-isolation --wheel --outdir $(RELEASE)/dist \
		-C build-dir=$(RELEASE) -C cmake.define.CMAKE_TOOLCHAIN_FILE=$(CURDIR)/cmake/manylinux.cmake \
		-C cmake.define.KEEL_CUDA=ON -C cmake.define.CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON
	$(VENV)/bin/auditwheel repair --plat manylinux_2_28_$$(uname -m) --only-plat \
		--exclude libtorch_cpu.so --wheel-dir dist $(RELEASE)/dist/*.whl
	$(VENV)/bin/python -m build --no-isolation --sdist --outdir dist

RELEASE_CHECKS ?= newest oldest git
check-release: wheel
	bash .ci/check_release.sh $(CONDA) $(RELEASE_CHECKS)

pin-api: install $(VENV)/.has-test
	env --unset PYTHONPATH $(VENV)/bin/python tests/packaging/public_api.py

setup: $(VENV)/.has-build $(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-docs

clean:
	rm -rf build dist python/torchkeel/*.so

install_wheel = $(1)/bin/python -m pip install --quiet --no-deps --force-reinstall $(BUILD)/dist/*.whl

install_with_pip = pip install --no-compile
install_with_uv = uv pip install --python $(@D)/bin/python

# Installs a dependency group of pyproject.toml into the environment that the stamp file lies in.
# The lock lets one installer at a time change it.
define install_group
	mkdir -p $(@D)
	flock $(@D) sh -ec 'test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D); \
		$(@D)/bin/python -m pip install --quiet "pip>=25.1" $(INSTALLER); \
		$(@D)/bin/python -m $(install_with_$(INSTALLER)) --group $*'
	touch $@
endef

conda_create = $(or $(CONDA),$(error `make $(MAKECMDGOALS)` needs micromamba, mamba or conda)) \
	create --quiet --yes --override-channels --channel conda-forge --prefix
CONDA_PLATFORM = linux-$(patsubst x86_64,64,$(shell uname -m))

# See cmake/manylinux.cmake. The compiler's `specs` would put its own folder in the library's RPATH.
$(TOOLCHAIN)/.is-complete:
	rm -rf $(@D)
	$(conda_create) $(abspath $(@D))/compiler gxx_impl_$(CONDA_PLATFORM)=12 sysroot_$(CONDA_PLATFORM)=2.28
	$(conda_create) $(abspath $(@D))/runtime libstdcxx-ng=7
	rm $(@D)/compiler/lib/gcc/*/*/specs
	touch $@

$(VENV)/.has-%: pyproject.toml
	$(install_group)

$(OLDEST_VENV)/.has-%: pyproject.toml
	$(install_group)
