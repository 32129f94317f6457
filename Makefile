# Each target installs what it lacks, builds, and runs. CMAKE_FLAGS are passed on to CMake, for example
#   make CMAKE_FLAGS=-DFERRY_CUDA_ARCHITECTURES=90-real
BUILD ?= build
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
CTEST = ctest --output-on-failure --no-tests=error

.PHONY: build run test test-gpu memcheck tsan asan lint format install clean

build:
	@tools/install-packages build
	cmake -S . -B $(BUILD) -G Ninja $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $$(nproc)

run: build
	$(BUILD)/moe-layer
	$(BUILD)/ferry-bench --tokens 1024 --calls 3 --runs 3

# The CUDA half of the suite is skipped where there is no GPU.
test: build
	tools/share-gpu $(CTEST) --test-dir $(BUILD)

test-gpu: build
	FERRY_REQUIRE_GPU=1 tools/share-gpu $(CTEST) --test-dir $(BUILD) -R '^Cuda/'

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
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build $(BUILD)-$@ --parallel $$(nproc)
	setarch -R $(CTEST) --test-dir $(BUILD)-$@ -E '^Cuda/|/Large\.|$(SKIP)'

lint: build
	@tools/install-packages lint
	tools/lint $(BUILD)

format:
	@tools/install-packages lint
	git ls-files -co --exclude-standard '*.[ch]pp' '*.cu' '*.cuh' | xargs clang-format-19 -i

install: build
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD) $(BUILD)-tsan $(BUILD)-asan
