# Each target installs what it lacks, builds, and runs. CMAKE_FLAGS are passed on to CMake, for example
#   make CMAKE_FLAGS=-DFERRY_CUDA_ARCHITECTURES=90-real
BUILD ?= build
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
# An environment of the build's own, unless you name an interpreter that has what tools/requirements.txt lists.
VENV = $(abspath $(BUILD))/venv
PYTHON ?= $(VENV)/bin/python

CTEST = ctest --output-on-failure --no-tests=error
PYTEST = env PYTHONPATH=$(abspath $(BUILD))/site $(PYTHON) -m pytest

.PHONY: build python run test test-nodes test-scale test-gpu test-gpu-nodes test-clients test-package test-model memcheck tsan asan lint format install clean

build:
	@tools/install-packages build
	cmake -S . -B $(BUILD) -G Ninja $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $$(nproc)

$(VENV)/bin/python: tools/requirements.txt
	@tools/install-packages python
	python3 -m venv --clear --copies $(VENV)
	$@ -m pip install --quiet --no-compile --requirement $< || { rm -rf $(VENV); false; }

# The package goes to $(BUILD)/site.
python: build $(filter $(VENV)/%,$(PYTHON))
	cmake -B $(BUILD) -DFERRY_BUILD_PYTHON=ON -DPython_EXECUTABLE=$$(command -v $(PYTHON))
	cmake --build $(BUILD) --parallel $$(nproc)
	rm -rf $(BUILD)/site
	cmake --install $(BUILD) --component python --prefix $(BUILD)/site >/dev/null

run: build
	$(BUILD)/moe-layer
	$(BUILD)/ferry-bench --tokens 1024 --calls 3 --runs 3

# The CUDA half of the C++ suite is skipped where there is no GPU. The Python tests run on the CPU.
test: python
	tools/share-gpu $(CTEST) --test-dir $(BUILD)
	FERRY_DEVICE=cpu $(PYTEST)

# The suite again, between nodes of 1, 2 and 3 ranks: on loopback, in network namespaces, and with writes reordered
# and every other rank's rings apart, as for a card that reaches the GPU's memory.
# In the namespaces, one test cuts a link and another counts its bytes, so they run one at a time.
NODE_TESTS = $(CTEST) --test-dir $(BUILD) -R '^Cpu/(Suite\..*|Large\.(WireBytes|TheModel).*)/processes'
test-nodes: build
	FERRY_TEST_NODE_SIZE=1 $(NODE_TESTS) --parallel 2
	FERRY_TEST_NODE_SIZE=2 FERRY_TEST_NAMESPACES=1 tools/with-nodes 8 $(NODE_TESTS)
	FERRY_TEST_NODE_SIZE=3 FERRY_TEST_REORDER=1 FERRY_TEST_GPU_DIRECT=1 $(NODE_TESTS) --parallel 2

# 256 ranks on 32 nodes. It takes 14 GB of memory.
test-scale: build
	FERRY_TEST_RANKS=256 FERRY_TEST_NODE_SIZE=8 FERRY_TEST_NAMESPACES=1 tools/with-nodes 32 \
	  $(BUILD)/ferry-tests --gtest_filter='Cpu/Large.TheModelOfScale*/processes'

test-gpu: python
	FERRY_REQUIRE_GPU=1 tools/share-gpu $(CTEST) --test-dir $(BUILD) -R '^Cuda/'
	FERRY_DEVICE=cuda tools/share-gpu $(PYTEST)

# The GPU's suite again, between nodes of 1, 2 and 3 ranks on loopback.
test-gpu-nodes: python
	for size in 1 2 3; do \
	  FERRY_REQUIRE_GPU=1 FERRY_TEST_NODE_SIZE=$$size tools/share-gpu $(CTEST) --test-dir $(BUILD) -R '^Cuda/(Suite|GpuOnly)\..*/processes' || exit; \
	done
	FERRY_DEVICE=cuda FERRY_TEST_NODE_SIZE=1 tools/share-gpu $(PYTEST)

# The dispatchers of SGLang, vLLM, Megatron-LM and torchtitan, from their releases. It needs a GPU.
test-clients: python
	$(PYTHON) -m pip download --quiet --no-deps --dest $(BUILD)/clients --requirement tests/python/clients/requirements.txt
	$(PYTHON) tests/python/clients/frameworks.py $(BUILD)/clients
	FERRY_DEVICE=cuda FERRY_CLIENTS=$(BUILD)/clients tools/share-gpu $(PYTEST) tests/python/clients

# Installs the last commit in each of pip's ways. It compiles the library three times.
test-package: $(filter $(VENV)/%,$(PYTHON))
	@tools/install-packages build
	$(PYTHON) -m pytest tests/package

test-model:
	@tools/install-packages model
	tests/model/check

memcheck: build
	FERRY_REQUIRE_GPU=1 tools/memcheck $(BUILD)/ferry-tests

# ThreadSanitizer cannot see an order that passes through another process, so it takes the ranks as threads.
tsan: SANITIZE = thread
tsan: SKIP = /processes
asan: SANITIZE = address,undefined
asan: SKIP = /threads
tsan asan:
	@tools/install-packages build
	cmake -S . -B $(BUILD)-$@ -G Ninja -DFERRY_SANITIZE=$(SANITIZE) -DFERRY_CUDA=OFF -DFERRY_BUILD_PROGRAMS=OFF \
	  -DCMAKE_UNITY_BUILD=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build $(BUILD)-$@ --parallel $$(nproc)
	setarch -R $(CTEST) --test-dir $(BUILD)-$@ --parallel 2 -E '^Cuda/|/Large\.|$(SKIP)'

lint: python
	@tools/install-packages lint
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	tools/lint $(BUILD) $(PYTHON)

format: $(filter $(VENV)/%,$(PYTHON))
	@tools/install-packages lint
	git ls-files -co --exclude-standard '*.[ch]pp' '*.cu' '*.cuh' | xargs clang-format-19 -i
	$(PYTHON) -m ruff format

install: build
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD) $(BUILD)-tsan $(BUILD)-asan
