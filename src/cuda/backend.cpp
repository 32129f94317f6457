// The CUDA back end.
#include "backend/backend.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nvtx3/nvtx3.hpp>
#include <thread>

#include "cuda/launches.hpp"
#include "cuda/regions.hpp"
#include "cuda/streams.hpp"

namespace ferry::gpu {
namespace {

using backend::Region;

// For a profiler, by the kind of `backend::AnyCall`.
constexpr std::array kRangeNames{"ferry dispatch", "ferry combine", "ferry barrier or refusal"};

int checked_ordinal(int ordinal) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU");
  if (ordinal < 0 || ordinal >= count) {
    throw InvalidArgument(fmt::format("cuda_device is {}, and this process sees {} GPUs", ordinal, count));
  }
  return ordinal;
}

class CudaBackend final : public backend::Backend {
 public:
  explicit CudaBackend(const GroupOptions& options)
      : ordinal_(checked_ordinal(options.cuda_device)), check_pointers_(options.check_pointers) {
    const OnDevice guard(ordinal_);
    check(cudaGetDeviceProperties(&properties_, ordinal_), "query the GPU");
    if (properties_.major < 8) throw SystemError(fmt::format("{} is older than sm_80", properties_.name));
    launcher_.emplace(properties_, options.force_vector_copies);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    own_stream_.reset(stream);
    lanes_.resize(options.lanes);
  }

  [[nodiscard]] backend::Hardware hardware() const override {
    backend::Hardware hardware{.ordinal = ordinal_};
    std::memcpy(hardware.identity.data(), &properties_.uuid, hardware.identity.size());
    return hardware;
  }

  [[nodiscard]] std::string pci_address() const override {
    return fmt::format("{:04x}:{:02x}:{:02x}.0", properties_.pciDomainID, properties_.pciBusID,
                       properties_.pciDeviceID);
  }

  [[nodiscard]] std::shared_ptr<void> make_current() const override {
    return std::make_shared<OnDevice>(ordinal_);
  }

  [[nodiscard]] std::vector<Link> links() const override { return {Link::gpu_peer, Link::pinned_host}; }

  [[nodiscard]] backend::Capacity capacity(Link link, i32 sharing, bool /*has_proxy*/) const override {
    // GB/s. An SM copies 50; it gets half of that for each direction, as it sends and receives at once.
    constexpr double kSmShare = 25;
    const i32 fair_share = properties_.multiProcessorCount / sharing;
    if (fair_share == 0) {
      throw InvalidArgument(fmt::format("{} ranks share a GPU of {} SMs, so they cannot all run at once",
                                        sharing, properties_.multiProcessorCount));
    }
    constexpr double kRingShare = 0.4;  // of L2. Longer rings fall out of it, and shorter ones stall.
    return {.fair_share = fair_share,
            .filling_sms =
                std::min(fair_share, std::max(4, static_cast<i32>(link_bandwidth(link, sharing) / kSmShare))),
            .streaming_bytes = static_cast<i64>(properties_.l2CacheSize * kRingShare) / sharing,
            .ahead_bytes = 64 << 10};
  }

  std::shared_ptr<Region> reserve(Link link, std::size_t bytes, std::span<const i32> ordinals) override {
    if (link == Link::pinned_host) return reserve_on_host(bytes);
    std::vector<i32> users{ordinal_};
    users.insert(users.end(), ordinals.begin(), ordinals.end());
    return std::make_shared<DeviceRegion>(driver_, bytes, std::move(users));
  }

  std::shared_ptr<Region> reserve_on_host(std::size_t bytes) override {
    return std::make_shared<PinnedRegion>(bytes, ordinal_);
  }

  // A card's writes go to the GPU, and their flags to the host. Older GPUs may see the flags first, and so
  // may one that reaches the host by another link than the card.
  std::shared_ptr<byte> allocate_for_card(std::size_t bytes) override {
    const bool in_order = properties_.major >= 9 && properties_.hostNativeAtomicSupported == 0 &&
                          properties_.gpuDirectRDMAWritesOrdering >= cudaGPUDirectRDMAWritesOrderingOwner;
    if (properties_.gpuDirectRDMASupported == 0 || !in_order)
      throw SystemError(fmt::format("{} does not take a card's writes in order", properties_.name));
    const OnDevice guard(ordinal_);
    void* memory = nullptr;  // Providers do not all take what the virtual-memory functions make.
    check(cudaMalloc(&memory, bytes), fmt::format("take {} MiB of GPU memory", bytes >> 20U));
    return {static_cast<byte*>(memory), [ordinal = ordinal_](byte* data) {
              const OnDevice owner(ordinal);
              cudaFree(data);
            }};
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const OnDevice guard(ordinal_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, own_stream_.get()), "copy memory");
    wait_for_own_stream();
  }

  void peek(std::span<u64> to, u64* from) override {
    const OnDevice guard(ordinal_);
    check(cudaMemcpyAsync(to.data(), from, to.size_bytes(), cudaMemcpyDefault, own_stream_.get()),
          "copy memory");
    check(cudaStreamSynchronize(own_stream_.get()), "copy memory");
  }

  void poke(u64& word, u64 value) override { copy(&word, &value, sizeof value); }

  void zero(void* to, std::size_t bytes) override {
    const OnDevice guard(ordinal_);
    check(cudaMemsetAsync(to, 0, bytes, own_stream_.get()), "clear memory");
    wait_for_own_stream();
  }

  [[nodiscard]] std::optional<std::string> foreign(const void* data) const override {
    if (!check_pointers_) return std::nullopt;
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, data), "look up a pointer");
    if (attributes.type == cudaMemoryTypeManaged) return std::nullopt;
    if (attributes.type != cudaMemoryTypeDevice) return "host memory";
    if (attributes.device != ordinal_) return fmt::format("memory of GPU {}", attributes.device);
    return std::nullopt;
  }

  std::shared_ptr<backend::Timeline> timeline(Stream stream) override {
    const OnDevice guard(ordinal_);
    return timelines_.of(Place::of(static_cast<cudaStream_t>(stream)));
  }

  [[nodiscard]] bool capturing(Stream stream) const override {
    const OnDevice guard(ordinal_);
    return Place::of(static_cast<cudaStream_t>(stream)).capture != 0;
  }

  // A capture on a stream that the caller did not name shows only when the driver turns down an allocation.
  [[nodiscard]] bool in_capture(Stream stream) const override {
    const OnDevice guard(ordinal_, OnDevice::Capture::strict);
    cudaStreamCaptureStatus status{};
    const bool found =
        cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) == cudaErrorStreamCaptureImplicit ||
        status != cudaStreamCaptureStatusNone || cudaFree(nullptr) == cudaErrorStreamCaptureUnsupported;
    if (found) cudaGetLastError();
    return found;
  }

  void launch(backend::AnyCall call, backend::Target target) override {
    const nvtx3::scoped_range range(kRangeNames.at(call.index()));
    const OnDevice guard(ordinal_);
    auto* const stream = static_cast<cudaStream_t>(target.stream);
    LaneOrder& order = lanes_[std::visit([](const auto* which) { return which->lane.index; }, call)];
    // First, since it may draw the stream into a capture.
    if (target.after) order.follow(stream, static_cast<cudaStream_t>(*target.after));
    const Place place = Place::of(stream);
    order.before_launch(stream, place);
    launcher_->launch(call, target);
    order.after_launch(stream, place);
  }

  void follow(Stream stream, Stream other, i32 lane) override {
    const OnDevice guard(ordinal_);
    lanes_[lane].follow(static_cast<cudaStream_t>(stream), static_cast<cudaStream_t>(other));
  }

  void launch_local(backend::LocalCall call, Stream stream) override {
    const OnDevice guard(ordinal_);
    launcher_->launch(call, stream);
  }

  // Asking the driver takes its lock, which would hold up the launches of other threads.
  void wait(Stream stream, u32& flag) override {
    poll_until([&] {
      const auto ask_at = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
      while (core::load_relaxed(flag) == 0) {
        if (std::chrono::steady_clock::now() > ask_at)
          return cudaStreamQuery(static_cast<cudaStream_t>(stream));
      }
      return cudaSuccess;
    });
  }

  void wait_for_calls() override {
    for (const LaneOrder& lane : lanes_) poll_until([&] { return lane.query(); });
  }

  void wait_for_device() override {
    wait_for_calls();  // these can be interrupted
    const OnDevice guard(ordinal_);
    check(cudaDeviceSynchronize(), "wait for the GPU");
  }

 private:
  // GB/s, for one rank in one direction.
  [[nodiscard]] double link_bandwidth(Link link, i32 sharing) const {
    if (link == Link::pinned_host) return 50;
    if (sharing > 1) return memory_bandwidth() / sharing;
    // NVLink, by generation.
    if (properties_.major >= 10) return 900;
    return properties_.major == 9 ? 450 : 300;
  }

  [[nodiscard]] double memory_bandwidth() const {
    const OnDevice guard(ordinal_);
    int kilohertz = 0;
    check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal_), "query the GPU");
    return 2e-6 * kilohertz * properties_.memoryBusWidth / 8;
  }

  void wait_for_own_stream() const {
    poll_until([&] { return cudaStreamQuery(own_stream_.get()); });
  }

  // CUDA's own waits cannot be interrupted. Like them this spins, until the wait has grown long.
  template <class Query>
  void poll_until(Query query) const {
    const OnDevice guard(ordinal_);
    Vigil vigil(*this);
    const auto tired = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
    cudaError_t status = query();
    for (; status == cudaErrorNotReady; status = query()) {
      vigil.tick();
      if (std::chrono::steady_clock::now() > tired)
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    check(status, "wait for the GPU");
  }

  int ordinal_;
  bool check_pointers_;
  Driver driver_;
  cudaDeviceProp properties_{};
  std::optional<Launcher> launcher_;
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> own_stream_{nullptr, cudaStreamDestroy};
  std::vector<LaneOrder> lanes_;
  Timelines timelines_;
};

}  // namespace
}  // namespace ferry::gpu

namespace ferry {

std::unique_ptr<backend::Backend> backend::make_cuda_backend(const GroupOptions& options) {
  return std::make_unique<gpu::CudaBackend>(options);
}

int cuda_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

}  // namespace ferry
