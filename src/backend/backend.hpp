// What the runtime needs from a kind of device.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "backend/region.hpp"
#include "core/call.hpp"
#include "core/permute_call.hpp"
#include "ferry/group.hpp"

namespace ferry::backend {

// A rank's device, as its peers need to know it.
struct Hardware {
  std::array<char, 16> identity{};  // the same for ranks that share the device
  i32 ordinal = 0;                  // in this process
};

// What a rank can take when `sharing` ranks have the device between them.
struct Capacity {
  i32 fair_share;       // the most SMs with which all of those ranks fit at once
  i32 filling_sms;      // enough to fill the link
  i64 streaming_bytes;  // of rings that stay in the cache
  i64 ahead_bytes = 0;  // of each peer, which one SM copies in the time that a dispatch waits for headers
};

// An order in which the device does its work. Memory that is freed in one can be used again in it at once.
struct Timeline {
  // All of its work is over, and there will be no more.
  std::atomic<bool> ended = false;
  // A graph's work comes again with each replay, so an idle device says nothing about it.
  bool replays = false;
};

struct Target {
  Stream stream;
  i32 sms;
  i32 filling_sms = sms;
  std::optional<Stream> after = std::nullopt;
};

using AnyCall = std::variant<const core::DispatchCall*, const core::CombineCall*, const core::BareCall*>;

// Calls that take no lane, and wait for no peer.
using LocalCall = std::variant<const core::CountCall*, const core::RollCall*, const core::PlaceCall*,
                               const core::ScatterCall*, const core::SlabCall*, const core::GatherCall*>;

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual Hardware hardware() const = 0;
  // As sysfs writes it. Empty for a CPU.
  [[nodiscard]] virtual std::string pci_address() const { return {}; }
  // While it is held, what another library asks of CUDA on this thread goes to this device.
  [[nodiscard]] virtual std::shared_ptr<void> make_current() const { return nullptr; }
  // Fastest first. The first is the device's own memory.
  [[nodiscard]] virtual std::vector<Link> links() const = 0;
  [[nodiscard]] virtual Capacity capacity(Link link, i32 sharing, bool has_proxy) const = 0;

  // `ordinals` are the other devices of this process that will use the region.
  [[nodiscard]] virtual std::shared_ptr<Region> reserve(Link link, std::size_t bytes,
                                                        std::span<const i32> ordinals) = 0;
  // Host memory that the device reaches at the same address.
  [[nodiscard]] virtual std::shared_ptr<Region> reserve_on_host(std::size_t bytes) = 0;
  // Memory of the device that a network card may read and write while calls run. Throws `SystemError` with
  // the reason if there is none.
  [[nodiscard]] virtual std::shared_ptr<byte> allocate_for_card(std::size_t /*bytes*/) {
    throw SystemError("it has no GPU");
  }

  // These return when they are done, and wait for no kernel.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  // A copy to the host of words that kernels may be writing. It cannot be interrupted.
  virtual void peek(std::span<u64> to, u64* from) = 0;
  // A store to a word that kernels or peers may be reading. It comes after the earlier ones.
  virtual void poke(u64& word, u64 value) = 0;
  virtual void zero(void* to, std::size_t bytes) = 0;

  // What kind of memory `data` is, if the device's calls cannot take it.
  [[nodiscard]] virtual std::optional<std::string> foreign(const void* data) const = 0;
  // Null where calls are synchronous.
  [[nodiscard]] virtual std::shared_ptr<Timeline> timeline(Stream stream) = 0;
  [[nodiscard]] virtual bool capturing(Stream stream) const = 0;
  // The same, or whether this thread captures some other stream.
  [[nodiscard]] virtual bool in_capture(Stream stream) const = 0;

  // Runs after every earlier launch of the call's lane. One thread at a time launches in a lane.
  virtual void launch(AnyCall call, Target target) = 0;
  // Has `stream` wait for what `other` has been given. The caller holds the lane.
  virtual void follow(Stream stream, Stream other, i32 lane) = 0;
  virtual void launch_local(LocalCall call, Stream stream) = 0;
  // Until the device has set `flag`, or the stream is idle.
  virtual void wait(Stream stream, u32& flag) = 0;
  // Until every launch so far has ended, those of graphs aside.
  virtual void wait_for_calls() = 0;
  virtual void wait_for_device() = 0;
  // The same, for a destructor.
  void drain() noexcept {
    try {
      wait_for_device();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed runs nothing more
    }
  }

  // A thread that waits in any of these calls `ask` about every 20 ms. Once that says yes, the thread calls
  // `hurry(true)`, and `hurry(false)` when its wait is over.
  struct Interrupts {
    std::function<bool()> ask;
    std::function<void(bool)> hurry;
  };
  void set_interrupts(Interrupts interrupts) { interrupts_ = std::move(interrupts); }

 protected:
  // One thread's wait.
  class Vigil {
   public:
    explicit Vigil(const Backend& backend) : interrupts_(backend.interrupts_) {}
    Vigil(const Vigil&) = delete;
    Vigil& operator=(const Vigil&) = delete;
    ~Vigil() {
      if (interrupted_) interrupts_.hurry(false);
    }

    void tick() {
      const auto now = std::chrono::steady_clock::now();
      if (!interrupts_.ask || interrupted_ || now - asked_ < std::chrono::milliseconds(20)) return;
      asked_ = now;
      interrupted_ = interrupts_.ask();
      if (interrupted_) interrupts_.hurry(true);
    }

   private:
    const Interrupts& interrupts_;
    std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
    bool interrupted_ = false;
  };

 private:
  Interrupts interrupts_;
};

std::unique_ptr<Backend> make_cpu_backend(const GroupOptions& options);
std::unique_ptr<Backend> make_cuda_backend(const GroupOptions& options);

inline std::unique_ptr<Backend> make_backend(const GroupOptions& options) {
  return options.device == Device::cuda ? make_cuda_backend(options) : make_cpu_backend(options);
}

}  // namespace ferry::backend
