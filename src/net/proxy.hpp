// The thread that carries a rank's parcels to other nodes, and lands theirs. It also keeps the heartbeats,
// since a provider may report a write to a dead peer as a success.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "core/parcel.hpp"
#include "net/line.hpp"
#include "os/descriptor.hpp"

namespace ferry::net {

class Proxy {
 public:
  struct Remote {
    i32 rank;
    Berth berth;  // The remotes' berths follow each other in memory.
  };

  // `wake` tells a CPU's calls that flags have been set. It is null for a GPU, which polls and is polled.
  Proxy(i32 rank, std::unique_ptr<Wire> wire, const std::vector<Remote>& remotes,
        std::span<const Greeting> porch, const Channel::Hooks& hooks, core::ParcelQueue& queue,
        std::function<void()> wake);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  // Flushes first.
  ~Proxy();

  // With every rank's address. Whichever thread uses the wire holds what `on_device` returns.
  void start(std::span<const Address> addresses, const std::function<std::shared_ptr<void>()>& on_device);
  // Returns a rank that has not been heard from by the deadline, or -1.
  [[nodiscard]] i32 await_contact(Clock::time_point deadline);
  // For the host. It comes after the parcels of the launches that have ended, but those of a later launch may
  // overtake it, unless `await_posts` comes between.
  void post(u64& flag, u64 value);
  // It waits for this rank's thread alone, and for no peer.
  void await_posts();
  // Until every peer has applied all that was posted, or has been silent for `patience`. Returns one that has
  // not, or -1.
  i32 flush(Clock::duration patience);

  [[nodiscard]] Vitals vitals(i32 rank) const;
  // Gives the rank to the replacement that is waiting, if one is. What was posted for the old one is dropped.
  bool admit(i32 rank);
  // Pings it, and waits for the answer or for as long as it takes to find it dead.
  void await_news_of(i32 rank);

 private:
  void serve();
  [[nodiscard]] bool is_to_take_parcels() { return !wake_ || (nudged_ && nudged_.exchange(false)); }
  bool take_parcels();
  void route(const core::Parcel& parcel);
  void land(u32 word);
  bool send();
  void attend(Line& line);
  void beat();
  void keep_house();
  void rest();
  void rouse();

  std::unique_ptr<Wire> wire_;
  core::ParcelQueue& queue_;
  std::function<void()> wake_;
  std::span<const Greeting> porch_;
  Berth first_berth_;
  std::vector<Line> lines_;
  std::vector<Line*> by_rank_;
  std::vector<Line*> busy_;
  std::vector<bool> is_busy_;  // by rank
  // The next lines to ping: among those that owe no answer, and those that do.
  std::size_t next_fresh_;
  std::size_t next_awaited_;
  u64 taken_ = 0;
  bool flags_set_ = false;
  bool said_farewell_ = false;
  bool over_ = false;
  Clock::time_point now_ = Clock::now();
  Clock::time_point next_chores_ = now_;
  Clock::time_point next_beat_ = now_;

  os::Descriptor bell_;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> nudged_ = false;
  std::atomic<bool> has_orders_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Vitals> vitals_;  // by rank, as of the last chores
  std::vector<core::Parcel> from_host_;
  i32 to_ping_ = -1;
  i32 to_admit_ = -1;
  bool admitted_ = false;
  u64 flushes_asked_ = 0;
  u64 flushes_done_ = 0;
  Clock::time_point flush_asked_;
  Clock::duration flush_patience_{};
  i32 unflushed_ = -1;
  bool leaving_ = false;
  std::thread thread_;
};

}  // namespace ferry::net
