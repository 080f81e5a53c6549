# Each target installs its dependencies in .venv, and requires only Python 3.14 or later and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MUTATIONS ?= 100000
GRAPHS ?= 50000
FIRST ?= 0
# cython-lint runs pycodestyle by name.
export PATH := $(abspath $(BIN)):$(PATH)

ARM_PREFIX := $(abspath build/arm/environment)
ARM_VERSION := $(shell cat .python-version)
ARM_CC ?= aarch64-linux-gnu-gcc
# With SVE and SME under qemu 7.2, NumPy's matrix products are wrong. Pointer authentication is slow to emulate.
I8MM_CPU := max,sve=off,sme=off,pauth=off
ARM_PYTHON = PYTHONPATH=$$PWD qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu $(1) $(ARM_PREFIX)/bin/python

define copy_tree
	mkdir -p $(1)
	find $(1) -name '*.py' -delete -o -name '*.pyx' -delete -o -name '*.md' -delete
	tar -c --exclude '*.so' --exclude __pycache__ $(filter-out build dist,$(wildcard *)) | tar -x -C $(1)
endef

# Runs the tests $(3) on the emulated processor $(1), which must select the build $(2).
define test_on_arm
	cd build/arm/source && $(ARM_PYTHON) -c 'from nnrt.kernels import BUILDS; assert BUILDS[0] == "$(2)", BUILDS'
	cd build/arm/source && $(ARM_PYTHON) -m pytest -q $(or $(TESTS),$(3))
endef

.PHONY: demo test lint build docs bench guards sanitize test-arm test-cuda fuzz differential clean

demo: export NNRT_BUILD_ISAS ?= native
demo: build
	$(BIN)/python -m nnrt demo

# mypy uses one core, so the build runs beside it.
test: $(VENV)/dev
	$(MAKE) --no-print-directory --jobs=2 lint build
	$(BIN)/python -m pytest -n auto

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $$(find nnrt tests benchmarks examples -name '*.pyx' -o -name '*.pxd')
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Regenerates docs/reference/ from docstrings and tables.
docs: build
	$(BIN)/python -m tools.reference_docs

# MODELS is a directory of additional .onnx and .tflite files to benchmark.
bench: $(VENV)/dev build
	$(BIN)/python -m pytest benchmarks $(if $(MODELS),--models $(MODELS))

# Runs the operators and the random graphs on an NVIDIA GPU, and fails if there is none.
test-cuda: $(VENV)/dev build
	$(BIN)/python -m pip install --quiet nvidia-cublas
	$(BIN)/python -c 'from nnrt.devices.cuda.runtime.driver import open_gpu; print(open_gpu(0).name)'
	$(BIN)/python -m pytest -n auto tests/devices/cuda

# Runs the tests twice, with a guard page after every buffer and then with one before it.
guards: $(VENV)/dev build
	for side in end start; do $(BIN)/python -m pytest -n auto -p tests.safety.guards --guard $$side $(TESTS) || exit; done

# Runs the tests in a copy of the tree that is built with AddressSanitizer and UBSan. It needs GCC.
# AddressSanitizer intercepts dlopen, so NVRTC cannot find its built-in library through its own run path.
sanitize: $(VENV)/dev
	$(call copy_tree,build/sanitize)
	cd build/sanitize && NNRT_BUILD_SANITIZED=1 $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	cd build/sanitize && PYTHONPATH=$$PWD ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_LIBRARY_PATH="$$(echo $(abspath $(VENV))/lib/python*/site-packages/nvidia/cu13/lib)" \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libubsan.so)" \
		$(abspath $(BIN))/python -m pytest -n auto --capture=sys $(TESTS)

# Cross-builds a copy of the tree for 64-bit Arm, and runs the kernel tests on each Arm build. It needs micromamba,
# and Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
test-arm: $(VENV)/installed $(ARM_PREFIX)/installed
	$(call copy_tree,build/arm/source)
	cd build/arm/source && NNRT_BUILD_ARCHITECTURE=aarch64 NNRT_BUILD_ISAS= CC="$(ARM_CC)" LDSHARED="$(ARM_CC) -shared" \
		CFLAGS="-DNDEBUG -I$(ARM_PREFIX)/include/python$(ARM_VERSION)" SETUPTOOLS_EXT_SUFFIX=.so \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	$(call test_on_arm,cortex-a72,baseline,tests/kernels)
	$(call test_on_arm,neoverse-n1,dotprod,tests/kernels/quantized)
	$(call test_on_arm,$(I8MM_CPU),i8mm,tests/kernels/quantized)

# ONNX Runtime is left out: under qemu it reads the host's processor topology, and crashes on import.
$(ARM_PREFIX)/installed: .python-version | $(VENV)/installed
	micromamba create --quiet --yes --prefix $(ARM_PREFIX) --platform linux-aarch64 -c conda-forge python=$(ARM_VERSION)
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --only-binary :all: --python-version $(ARM_VERSION) \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--target $(ARM_PREFIX)/lib/python$(ARM_VERSION)/site-packages flatbuffers ml_dtypes msgspec onnx pytest
	touch $@

# Fuzzes nnrt with MUTATIONS mutations of the model files that the front ends' tests generate.
fuzz: $(VENV)/dev build
	$(BIN)/python -m pytest -q -p tests.safety.recording --record build/originals tests/frontends/onnx tests/frontends/tflite
	$(BIN)/python -m tests.safety.fuzzing --originals build/originals --count $(MUTATIONS)

# Compares GRAPHS random graphs, from the index FIRST, with a reference. They are partitioned by instruction set.
differential: $(VENV)/dev build
	$(BIN)/python -m tests.differential --first $(FIRST) --count $(GRAPHS)

build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group build
	NNRT_BUILD_NOTHING=1 $(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

$(VENV)/dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --group dev
	for group in onnxruntime litert; do $(BIN)/python -m pip install --quiet --only-binary :all: --group $$group \
		|| echo "$$group cannot be installed for this Python: the tests that need it are skipped"; done
	touch $@

clean:
	rm -rf build dist *.egg-info
	find nnrt -name '*.so' -delete
