#include "harness/machine.hpp"

#include <chrono>
#include <fstream>
#include <new>

namespace ferry::harness {
namespace {

class CpuMachine final : public Machine {
 public:
  [[nodiscard]] std::string name() const override {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
    }
    return "CPU";
  }
  [[nodiscard]] GroupOptions options() const override { return {}; }
  [[nodiscard]] Stream stream() const override { return nullptr; }

  [[nodiscard]] std::size_t memory_in_use() const override {
    std::ifstream maps("/proc/self/maps");
    std::size_t bytes = 0;
    for (std::string line; std::getline(maps, line);) {
      if (line.find("memfd:") == std::string::npos) continue;
      bytes += std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
    }
    return bytes;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    static constexpr std::align_val_t kLine{64};
    return {::operator new(bytes, kLine), [](void* memory) { ::operator delete(memory, kLine); }};
  }
  void write(void* to, std::span<const std::byte> from) override { copy(to, from.data(), from.size()); }
  std::span<const std::byte> read(const void* from, std::size_t bytes) override {
    return {static_cast<const std::byte*>(from), bytes};
  }
  void fill(void* to, std::byte value, std::size_t bytes) override {
    if (bytes > 0) std::memset(to, static_cast<int>(value), bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void synchronize() override {}

  std::function<void()> capture(const std::function<void()>& work) override { return work; }
  double time(const std::function<void()>& work) override {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
};

}  // namespace

std::unique_ptr<Machine> Machine::open(Device device, [[maybe_unused]] int rank) {
  if (device == Device::cpu) return std::make_unique<CpuMachine>();
#ifdef FERRY_HAS_CUDA
  return open_cuda_machine(rank);
#else
  throw std::runtime_error("this build has no CUDA");
#endif
}

}  // namespace ferry::harness
