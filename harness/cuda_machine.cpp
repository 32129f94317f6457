// `cudaFree` waits for every kernel on the GPU, and another rank's may be waiting for this one. So memory is
// kept for reuse until the machine closes.
#include <cuda_runtime_api.h>

#include <map>

#include "harness/machine.hpp"

namespace ferry::harness {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

class CudaMachine final : public Machine {
 public:
  explicit CudaMachine(int rank) {
    int count = 0;
    check(cudaGetDeviceCount(&count));
    ordinal_ = rank % count;
    check(cudaSetDevice(ordinal_));
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&stop_));
  }

  ~CudaMachine() override {
    for (const auto& [bytes, memory] : spare_) cudaFree(memory);
    for (void* const memory : pinned_) cudaFreeHost(memory);
    cudaEventDestroy(start_);
    cudaEventDestroy(stop_);
    cudaStreamDestroy(stream_);
  }

  [[nodiscard]] std::string name() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal_));
    return properties.name;
  }
  [[nodiscard]] GroupOptions options() const override {
    return {.device = Device::cuda, .cuda_device = ordinal_, .stream = stream_};
  }
  [[nodiscard]] Stream stream() const override { return stream_; }

  [[nodiscard]] std::size_t memory_in_use() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total));
    return total - free;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* memory = nullptr;
    if (auto spare = spare_.extract(bytes)) {
      memory = spare.mapped();
    } else {
      check(cudaMalloc(&memory, bytes));
    }
    return {memory, [this, bytes](void* freed) { spare_.emplace(bytes, freed); }};
  }

  void write(void* to, std::span<const std::byte> from) override {
    synchronize();
    copy(to, from.data(), from.size());
    synchronize();
  }

  std::span<const std::byte> read(const void* from, std::size_t bytes) override {
    synchronize();
    if (bytes > pinned_bytes_) {
      pinned_bytes_ = std::max(bytes, 2 * pinned_bytes_);
      check(cudaMallocHost(&pinned_.emplace_back(), pinned_bytes_));
    }
    if (bytes == 0) return {};
    copy(pinned_.back(), from, bytes);
    synchronize();
    return {static_cast<const std::byte*>(pinned_.back()), bytes};
  }

  void fill(void* to, std::byte value, std::size_t bytes) override {
    if (bytes > 0) check(cudaMemsetAsync(to, static_cast<int>(value), bytes, stream_));
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  }
  void synchronize() override { check(cudaStreamSynchronize(stream_)); }

  std::function<void()> capture(const std::function<void()>& work) override {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    cudaGraph_t graph = nullptr;
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_, &graph));
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph));
    check(cudaGraphDestroy(graph));
    return [stream = stream_, held = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(held.get(), stream));
    };
  }

  double time(const std::function<void()>& work) override {
    check(cudaEventRecord(start_, stream_));
    work();
    check(cudaEventRecord(stop_, stream_));
    check(cudaEventSynchronize(stop_));
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_, stop_));
    return milliseconds / 1e3;
  }

 private:
  int ordinal_ = 0;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  std::multimap<std::size_t, void*> spare_;
  std::vector<void*> pinned_;
  std::size_t pinned_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Machine> open_cuda_machine(int rank) { return std::make_unique<CudaMachine>(rank); }

}  // namespace ferry::harness
