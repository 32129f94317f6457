// The host back end: the protocol over shared memory, run by the caller's thread and its workers.
#include "backend/backend.hpp"

#include <algorithm>

#include "backend/host_region.hpp"
#include "core/bare.hpp"
#include "core/combine.hpp"
#include "core/count.hpp"
#include "core/permute.hpp"
#include "core/places.hpp"
#include "core/roll.hpp"
#include "cpu/crew.hpp"
#include "cpu/workers.hpp"
#include "os/identity.hpp"

namespace ferry::cpu {
namespace {

using backend::Region;

class CpuBackend final : public backend::Backend {
 public:
  [[nodiscard]] backend::Hardware hardware() const override { return {}; }
  [[nodiscard]] std::vector<Link> links() const override { return {Link::shared_memory}; }

  [[nodiscard]] backend::Capacity capacity(Link /*link*/, i32 sharing, bool has_proxy) const override {
    constexpr i32 kMaxThreads = 256;   // threads sleep, so they need not all have a core
    constexpr i32 kThreadsToFill = 8;  // at 10 GB/s a core, these take a socket's share of memory bandwidth
    // A proxy that has to share its core nearly halves the bandwidth between nodes.
    const i32 cores = os::usable_cores() / sharing - (has_proxy ? 1 : 0);
    return {.fair_share = kMaxThreads,
            .filling_sms = std::clamp(cores, 1, kThreadsToFill),
            .streaming_bytes = i64{1} << 20};
  }

  std::shared_ptr<Region> reserve(Link /*link*/, std::size_t bytes,
                                  std::span<const i32> /*ordinals*/) override {
    return reserve_on_host(bytes);
  }
  std::shared_ptr<Region> reserve_on_host(std::size_t bytes) override {
    return std::make_shared<backend::HostRegion>(bytes);
  }

  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
  void peek(std::span<u64> to, u64* from) override {
    for (u64& word : to) word = core::load_acquire(*from++);
  }
  void poke(u64& word, u64 value) override { core::store_release(word, value); }
  void zero(void* to, std::size_t bytes) override { std::memset(to, 0, bytes); }

  [[nodiscard]] std::optional<std::string> foreign(const void* /*data*/) const override {
    return std::nullopt;
  }
  std::shared_ptr<backend::Timeline> timeline(Stream /*stream*/) override { return nullptr; }
  [[nodiscard]] bool capturing(Stream /*stream*/) const override { return false; }
  [[nodiscard]] bool in_capture(Stream /*stream*/) const override { return false; }

  void launch(backend::AnyCall call, backend::Target target) override {
    std::visit([&](const auto* which) { run(*which, target.sms); }, call);
  }
  void follow(Stream /*stream*/, Stream /*other*/, i32 /*lane*/) override {}
  void launch_local(backend::LocalCall call, Stream /*stream*/) override {
    std::visit([&](const auto* which) { run_local(*which); }, call);
  }
  void wait(Stream /*stream*/, u32& /*flag*/) override {}
  void wait_for_calls() override {}
  void wait_for_device() override {}

 private:
  template <class Call>
  static std::function<void(i32)> job_of(const Call& call, i32 threads) {
    return [&call, threads](i32 thread) {
      Crew crew(thread, threads, core::table_bytes(call));
      core::run(crew, call);
    };
  }

  template <class Call>
  void run(const Call& call, i32 threads) {
    Vigil vigil(*this);
    const Idler::AfterNaps after_naps([&] { vigil.tick(); });
    workers_.at(call.lane.index).run(threads, job_of(call, threads), Idler::AfterNaps::run);
  }

  template <class Call>
  void run_local(const Call& call) {
    if constexpr (std::is_same_v<Call, core::ScatterCall>) {
      core::PlaceCall place = call.place;
      place.tallies = nullptr;  // one crew has no picks before its own
      run_local(place);
    }
    if constexpr (std::is_base_of_v<core::RowCall, Call>) {
      share_out(call);
    } else {
      job_of(call, 1)(0);
    }
  }

  template <class Call>
  void share_out(const Call& call) {
    constexpr i64 kBytesAThread = 1 << 20;  // worth waking one for
    // A caller that finds the workers busy works alone.
    const std::unique_lock lock(local_mutex_, std::try_to_lock);
    const i32 most = lock ? capacity(Link::shared_memory, 1, false).filling_sms : 1;
    const i64 threads = std::clamp<i64>(i64{call.items} * call.row_bytes / kBytesAThread, 1, most);
    const auto job = [&](i64 thread) {
      Porter porter;
      for (i64 item = call.items * thread / threads; item < call.items * (thread + 1) / threads; ++item)
        core::move(porter, call, static_cast<i32>(item), {0, call.row_bytes});
    };
    local_workers_.run(static_cast<i32>(threads), job, [] {});
  }

  std::array<Workers, core::kMaxLanes> workers_;
  std::mutex local_mutex_;
  Workers local_workers_;
};

}  // namespace
}  // namespace ferry::cpu

std::unique_ptr<ferry::backend::Backend> ferry::backend::make_cpu_backend(const GroupOptions& /*options*/) {
  return std::make_unique<cpu::CpuBackend>();
}
