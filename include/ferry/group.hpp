// The ranks that exchange tokens, and the calls that they make together.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ferry/array.hpp"
#include "ferry/call.hpp"
#include "ferry/combine.hpp"
#include "ferry/dispatch.hpp"
#include "ferry/error.hpp"
#include "ferry/export.hpp"
#include "ferry/member.hpp"
#include "ferry/rendezvous.hpp"

namespace ferry {

namespace runtime {
class Engine;
}

enum class Device : std::uint8_t { cpu, cuda };

/// The memory through which ranks reach each other.
enum class Link : std::uint8_t { shared_memory, gpu_peer, pinned_host };

/// The number of GPUs that Ferry can use: 0 with no driver, or in a build without CUDA.
FERRY_API int cuda_devices();

struct NetworkCard {
  std::string provider;  ///< libfabric's: "efa", "verbs" or "tcp"
  std::string interface;
  std::string pci;  ///< its address, if the provider knows
  /// It can reach a GPU's memory. From `Group::network_card`: it does.
  bool gpu_direct = false;
};

/// Those that Ferry can use between nodes. Throws `SystemError` if libfabric is not installed.
FERRY_API std::vector<NetworkCard> network_cards();

/// `device`, `lanes`, `staging_bytes`, `on_loss` and `once_a_node` must be the same on every rank.
struct GroupOptions {
  Device device = Device::cpu;
  int cuda_device = 0;
  /// The stream that this thread works on, if any. A group cannot be built while it is being captured.
  Stream stream = nullptr;
  int lanes = 3;
  /// Shared equally by the lanes, and within a lane by the ranks.
  std::size_t staging_bytes = std::size_t{56} << 20;
  /// The cap on the pool, which is mapped as it is needed. 0: no pool, and every call is staged.
  std::size_t pool_bytes = std::size_t{4} << 30;
  /// The default for `Launch::sms`. 0: from the device's bandwidth, and the ranks that share it.
  int sms = 0;
  /// The longest that any wait may go without progress.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  OnLoss on_loss = OnLoss::fail;
  /// Ranks with the same name share memory, and others use the network. Default: FERRY_NODE, or else ranks
  /// are one node if they share a kernel and a network namespace.
  std::string node = {};
  /// A token crosses to each node once, and a combine sums and rounds within each node first. False: rows go
  /// from rank to rank, and the bits are those of a single node.
  bool once_a_node = true;
  /// Default: FERRY_PROVIDER, or else the first of "efa", "verbs" and "tcp" that there is.
  std::string provider = {};
  /// Default: FERRY_INTERFACE, or else the provider's nearest to the GPU.
  std::string interface = {};
  /// Whether rows go between a card and the GPU's memory where they can, in a group that does not mask.
  /// Default: yes, unless FERRY_GPU_DIRECT is 0.
  std::optional<bool> gpu_direct = std::nullopt;
  /// False: fail rather than go through the host's memory, where GPUs cannot reach each other's, or a card
  /// that offers `gpu_direct` cannot reach this one's.
  bool allow_slower_link = true;
  /// Asks the driver which device holds each array, for about a microsecond a call. False: the caller
  /// vouches.
  bool check_pointers = true;
  bool force_host_windows = false;   ///< Takes the path of GPUs without peer access.
  bool force_vector_copies = false;  ///< Takes the path of GPUs without bulk copies.
  bool force_reordering = false;     ///< Delays each write to another node by a random time.
  /// Takes the path of `gpu_direct` with any card, and host memory in place of the GPU's.
  bool force_gpu_direct = false;
  /// Where a timeout leaves a dump of the flight recorder. Default: nowhere.
  std::filesystem::path dump_directory = {};
  /// Takes each line of the log. Default: standard error.
  std::function<void(std::string_view)> log = nullptr;
  /// Hears of each refusal and timeout at once, masked or not, perhaps on another thread. It must not call
  /// the group.
  std::function<void(const Error&)> on_failure = nullptr;
  /// Asked about every 20 ms, on a thread that is waiting in a call. It must not call the group. If it
  /// returns true or throws, the call either ends soon as it would have, or throws `Timeout`.
  std::function<bool()> interrupted = nullptr;
  /// Hears of a timeout that no call has thrown after 5 s, as in a program that only replays graphs. It runs
  /// on another thread, and must not call the group.
  std::function<void(const Timeout&)> on_unthrown = nullptr;
  /// What a timeout's message starts with, for a log scanner. It must not call the group.
  std::function<std::string(const TimeoutRecord&)> preface = nullptr;
};

/// Bytes between this rank and one other since the group was built, counted as they move.
struct Traffic {
  std::uint64_t sent = 0;       ///< rows and scales written to the peer
  std::uint64_t pulled = 0;     ///< rows read from the peer
  std::uint64_t metadata = 0;   ///< ids and weights written beside the rows
  std::uint64_t waited_ns = 0;  ///< for the peer to make a call that this rank had made
  /// To a peer of another node: headers, rows and credits, before they are batched.
  std::uint64_t messages = 0;
};

struct MemoryUse {
  std::size_t staging = 0;      ///< rings, flags and the lanes' state, as allocated
  std::size_t pool_used = 0;    ///< held by arrays
  std::size_t pool_mapped = 0;  ///< taken from the device
  std::size_t pool_cap = 0;
  std::size_t overflow_mapped = 0;  ///< taken for arrays that did not fit in the pool
};

/// Every rank makes the same calls in each lane, in the same order. Threads may share a group.
///
/// A call that fails leaves counts of zero, ids of -1 and sums of NaN. It throws if it waits for the device,
/// as every CPU call does. Otherwise a later call or `check` throws; that later call still takes its turn, so
/// that the ranks stay in step.
class FERRY_API Group {
 public:
  /// Collective. If it fails on one rank, it throws on all.
  explicit Group(Membership membership, GroupOptions options = {});
  Group(Group&& other) noexcept = default;
  Group& operator=(Group&& other) noexcept;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  /// Sends each token to the ranks that hold its experts.
  Received dispatch(const Tokens& tokens, const Routing& routing, const Launch& launch = {},
                    const Outputs& outputs = {});
  /// Sends new rows along a known route: the backward pass of a combine. The host never waits.
  Received redispatch(const Tokens& tokens, const Route& route, const Launch& launch = {},
                      const Outputs& outputs = {});
  /// Brings the experts' rows back to their tokens, summed. The host never waits.
  void combine(const ExpertRows& rows, const Route& route, const Sum& sum, const Launch& launch = {});

  /// Split calls. The send stages its whole batch and waits for no peer's part in this call; no SM is busy
  /// between it and the receive. A dispatch needs `max_tokens`. A send with bad arguments logs them, returns
  /// empty arrays and throws from `receive`, like its peers, so that all ranks keep to the same lanes.
  Sent send_dispatch(const Tokens& tokens, const Routing& routing, const Launch& launch = {},
                     const Outputs& outputs = {});
  Sent send_redispatch(const Tokens& tokens, const Route& route, const Launch& launch = {},
                       const Outputs& outputs = {});
  [[nodiscard]] Pending send_combine(const ExpertRows& rows, const Route& route, const Sum& sum,
                                     const Launch& launch = {});

  /// Holds the stream, or a CPU's caller, until every rank has got here.
  void barrier(const Launch& launch = {});
  /// Takes the turn of a whole call that this rank cannot make. Its peers refuse theirs, and it throws
  /// `InvalidArgument`. `reason` follows "rank N", as in "passed a list for x".
  [[noreturn]] void refuse(std::string_view reason, const Launch& launch = {});
  /// The same in place of a send. It holds the lane as the peers do, and throws from `receive`.
  [[nodiscard]] Pending refuse_send(std::string_view reason, const Launch& launch = {});

  /// Counts where this rank's tokens would go, with no word to any peer. An id out of range counts as none.
  void count(const Routing& routing, const PickCounts& counts, Stream stream = nullptr);

  /// A dense array from the pool, or from ordinary memory if that is full. Peers can read an expert's output
  /// in place only from the pool.
  [[nodiscard]] Array allocate(Type type, std::int64_t rows, std::int64_t columns, Stream stream = nullptr);

  /// Puts expert e on rank `owners[e]`. A rank numbers its experts in the order of their ids. It waits for
  /// the calls that this group has launched. Keep the result while a graph, a `count` or another group uses
  /// it.
  [[nodiscard]] Placement place(std::span<const int> owners);

  /// Changes this rank's deadline, also for the calls that are running and those that graphs have captured.
  void set_timeout(std::chrono::milliseconds timeout);

  /// Writes this rank's flight recorder into `directory`, for `ferry explain`, and returns the file. It waits
  /// for no call, and any thread may ask.
  std::filesystem::path dump(const std::filesystem::path& directory);

  /// Throws the oldest failure that has not been thrown yet. It does not wait for the device.
  void check();
  /// Collective: waits for the device, drops pending receives and failures, and works again after a timeout.
  /// Memory that was freed to one stream can then serve any. In a group that masks, it is `rejoin` of all
  /// ranks that are not dead.
  void reset();
  /// Waits for the device and lets go of the group's resources, without waiting for any peer's calls. It
  /// first gets what this rank has sent to the other nodes, so a process must not end without it.
  void close() noexcept;

  // These five are for a group that masks.

  /// By rank. Survivors agree on who is masked, and since when, once they have made a further call together.
  [[nodiscard]] std::vector<Member> members() const;
  /// Leaves a rank out from this point of the stream. The others follow, and that rank fails.
  void mask(int rank, Stream stream = nullptr);
  /// Sets [R] int32 `flags` to 1 for each rank that is masked at this point of the stream, and 0 for the
  /// others.
  void list_masked(const View& flags, Stream stream = nullptr);
  /// Sets [T] byte `flags` to 1 for each token of `route` that picks such a rank, or for all if the route is
  /// void. After a combine, every sum that is not flagged is exact.
  void flag_lost_tokens(const Route& route, const View& flags, Stream stream = nullptr);
  /// Lets `ranks` back in. They call it, and so does every rank that is in, between the same two calls. It
  /// waits for the device, and drops pending receives, failures and routes. Graphs stay valid.
  ///
  /// With `wait`, it masks those that have not come by the deadline, or throws `Timeout` on a rank that is
  /// still out. Without, the next call does either; then every live rank must make every such call, and no
  /// replacement can join.
  void rejoin(std::span<const int> ranks, bool wait = true);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;
  /// Inside this rank's node.
  [[nodiscard]] Link link() const;
  /// Each rank's node. They are numbered from 0, in the order of their first ranks.
  [[nodiscard]] std::vector<int> nodes() const;
  /// Through which this rank reaches the other nodes, if there are any.
  [[nodiscard]] std::optional<NetworkCard> network_card() const;
  [[nodiscard]] int default_sms() const;
  /// The most that `Launch::sms` may be.
  [[nodiscard]] int max_sms() const;
  [[nodiscard]] MemoryUse memory() const;
  /// By peer, over the calls that have ended. This rank's own entry is zero: nothing crosses a link.
  [[nodiscard]] std::vector<Traffic> traffic() const;

 private:
  [[nodiscard]] runtime::Engine& engine() const;

  std::shared_ptr<runtime::Engine> engine_;
};

}  // namespace ferry
