# PYTHON makes the virtual environment, and runs gpu-check. ARGS goes to pytest.
PYTHON ?= python3
OUT ?= results
ARGS ?=
STAGES ?=
# Stops glibc from returning freed tensors to the system, which is stock PyTorch's best case.
# `make bench MALLOC=` measures with the default settings.
MALLOC ?= MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184

BIN := .venv/bin
PIP := $(BIN)/pip --disable-pip-version-check
PROJECT := .venv/project
INSTALLED := .venv/installed
SETTINGS := build/settings
COMPILED := build/compiled
GPU_TOOLS := build/gpu-tools
SANITIZED := build/sanitize
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
NEON := build/neon
NEON_CXX ?= aarch64-linux-gnu-g++
# The tests that reach the CPU kernels and the op layer most directly.
KERNEL_TESTS := $(patsubst %,tests/test_%.py,properties primitives cpu_kernels nonlinear wrong_arguments)
NATIVE = $(sort $(shell find $(1) -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh'))

.PHONY: build run test sanitize neon bench lint gpu-check gpu-tools clean FORCE
.NOTPARALLEL:

build: $(COMPILED)

run: build
	$(BIN)/python examples/digits.py
	$(BIN)/python -m benchmarks

test: build
	$(BIN)/python -m pytest $(ARGS)

# Builds a copy of the package of its own. Python is not built with AddressSanitizer, so that has to
# be loaded first. It fills new memory with NaNs. A report ends the process, so none is captured.
sanitize: $(INSTALLED)
	@mkdir -p $(SANITIZED)
	PATH="$(abspath $(BIN)):$$PATH" PYKERNELS_CUDA=0 LDFLAGS="$(SANITIZERS)" \
	  PYKERNELS_CXXFLAGS="-O1 -g1 -fno-wrapv --param=asan-instrumentation-with-call-threshold=0 $(SANITIZERS)" \
	  $(BIN)/python setup.py build --force --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib \
	  > $(SANITIZED)/log.txt 2>&1 || { cat $(SANITIZED)/log.txt; exit 1; }
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:abort_on_error=1:malloc_fill_byte=255:max_malloc_fill_size=99999999 \
	  UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1 PYTHONPATH="$(CURDIR)/$(SANITIZED)/lib" \
	  $(BIN)/python -P -m pytest -o pythonpath="$(SANITIZED)/lib ." --import-mode=append \
	  --capture=sys -k "not simulator and not cuda" $(or $(ARGS),$(KERNEL_TESTS))

neon: build $(NEON)/guest $(NEON)/host.so
	$(BIN)/python -m pytest --generic-library $(NEON)/host.so -k generic $(or $(ARGS),$(KERNEL_TESTS))

bench: build
	@mkdir -p "$(OUT)"
	$(MALLOC) $(BIN)/python -m pytest benchmarks --benchmark-json="$(OUT)/bench.json" $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(call NATIVE,csrc tests)

gpu-check: export PYTEST_ADDOPTS += $(ARGS)
gpu-check:
	@rm -f $(COMPILED)  # the check leaves a build for one GPU in its place
	PYTHONPATH="$(CURDIR)/$(GPU_TOOLS)$${PYTHONPATH:+:$$PYTHONPATH}" \
	  $(PYTHON) -m benchmarks.gpu_check "$(OUT)" $(STAGES)

# Run where there is a network. These are pure Python, so the folder can travel to any machine.
gpu-tools:
	$(PYTHON) -m pip install --upgrade --no-compile --target $(GPU_TOOLS) \
	  pybind11 pytest pytest-benchmark pytest-timeout pytest-xdist rich "setuptools<82"

clean:
	rm -rf build dist *.egg-info .benchmarks .mypy_cache .pytest_cache .ruff_cache
	find pykernels -name '*.so' -delete
	find benchmarks examples pykernels tests -name __pycache__ -prune -exec rm -r {} +

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Set PYTHON to 3.11 or later")'
	$(PYTHON) -m venv .venv

# pip would compile everything afresh at each install, so it gets the project without setup.py.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	mkdir -p $(PROJECT)
	ln -sf ../../pyproject.toml ../../README.md ../../pykernels $(PROJECT)
	$(BIN)/python -c 'import sys, tomllib; config = tomllib.load(sys.stdin.buffer);'\
	'print(*config["build-system"]["requires"], sep="\n")' < $< > $(PROJECT)/build-requirements.txt
	$(PIP) install -r $(PROJECT)/build-requirements.txt
	$(PIP) install --no-build-isolation --editable "$(PROJECT)[test,lint]"
	@touch $@

$(NEON)/%.o: %.cpp $(filter %.h,$(call NATIVE,csrc/common csrc/cpu))
	@mkdir -p $(@D)
	$(NEON_CXX) -std=c++20 -O3 -ffp-contract=fast -Wall -Wno-psabi -Wno-maybe-uninitialized -Icsrc \
	  -c $< -o $@

$(NEON)/tests/neon/guest.o: tests/neon/channel.h

$(NEON)/guest: $(patsubst %.cpp,$(NEON)/%.o,$(filter %.cpp,$(call NATIVE,csrc/cpu)) tests/neon/guest.cpp)
	$(NEON_CXX) -static $^ -o $@

$(NEON)/host.so: tests/neon/host.cpp $(NEON)/guest
	$(CXX) -std=c++20 -O1 -shared -fPIC -Icsrc -DPYKERNELS_GUEST='"qemu-aarch64 $(NEON)/guest"' $< -o $@

# What decides the result besides the sources' contents. Touched only when it changes.
$(SETTINGS): FORCE
	@mkdir -p build
	@echo "$(PYKERNELS_CUDA), $(PYKERNELS_CUDA_ARCHS), $(CUDA_HOME), $$(command -v nvcc)," \
	  $(call NATIVE,csrc) > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

# --force leaves it to ninja to find what changed, which unlike setuptools also looks at flags.
$(COMPILED): $(INSTALLED) $(SETTINGS) setup.py $(call NATIVE,csrc)
	@echo "Compiling the kernels. The first time takes a few minutes; see build/log.txt."
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python setup.py build_ext --inplace --force \
	  > build/log.txt 2>&1 || { cat build/log.txt; exit 1; }
	@touch $@
