// A group's life: its set-up, and the resources that its calls use.
#pragma once

#include "runtime/door.hpp"
#include "runtime/lanes.hpp"
#include "runtime/network.hpp"
#include "runtime/pool.hpp"
#include "runtime/register.hpp"
#include "runtime/watchdog.hpp"

namespace ferry::runtime {

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  using MakeBackend = std::function<std::unique_ptr<backend::Backend>(const GroupOptions&)>;

  // Of a group that masks.
  struct Eras {
    std::atomic<u64> settled = 0;  // that this rank's calls are in
    bool newcomer = false;         // a replacement that is in none yet
  };

  // Collective, unless the rank is a replacement.
  Engine(Membership membership, GroupOptions options, const MakeBackend& make_backend);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] i32 rank() const { return membership_.rank; }
  [[nodiscard]] i32 ranks() const { return membership_.ranks; }
  [[nodiscard]] const GroupOptions& options() const { return options_; }
  [[nodiscard]] bool masks() const { return options_.on_loss == OnLoss::mask; }
  [[nodiscard]] Link link() const { return fabric_->link(); }
  [[nodiscard]] const core::WindowLayout& layout() const { return fabric_->layout(); }
  [[nodiscard]] i32 sharing() const { return sharing_; }
  [[nodiscard]] i32 default_sms() const { return options_.sms != 0 ? options_.sms : capacity_.filling_sms; }
  [[nodiscard]] const backend::Capacity& capacity() const { return capacity_; }

  [[nodiscard]] backend::Backend& backend() const { return *backend_; }
  [[nodiscard]] Pool& pool();
  [[nodiscard]] const Heap::Timeline& table_timeline() const { return table_timeline_; }
  [[nodiscard]] Lanes& lanes() { return *lanes_; }
  [[nodiscard]] Watchdog& watchdog() { return *watchdog_; }

  // A lane as the back end sees it.
  [[nodiscard]] core::Lane lane(i32 index) const;

  [[nodiscard]] const Roster& roster() const { return *roster_; }
  [[nodiscard]] std::optional<NetworkCard> network_card() const {
    return network_ ? std::optional(network_->card()) : std::nullopt;
  }
  [[nodiscard]] core::Addresses addresses(i32 peer) const;
  // As `core::Lane::tell`, from the host and with the device idle. Only `start_era` puts later calls behind
  // it.
  void tell(i32 peer, u64& flag, u64 value);

  [[nodiscard]] MemoryUse memory() const;
  // Collective.
  void reset();

  [[nodiscard]] const Eras& eras() const { return eras_; }
  [[nodiscard]] bool reaches(i32 rank) const { return roster_->is_remote(rank) || fabric_->reaches(rank); }
  // It is of this node, and was last known to be where this rank is not.
  [[nodiscard]] bool is_elsewhere(i32 rank) const;
  // A replacement that is not let in gives its entry in the store back, since the old process may be alive.
  void withdraw() noexcept;
  [[nodiscard]] bool has_replacement(i32 rank) const;
  // These two need the device to be idle. Gives a rank to its replacement, if one has come.
  bool admit(i32 rank);
  void start_era(u64 era);

  [[nodiscard]] std::chrono::milliseconds timeout();
  [[nodiscard]] bool interrupted() const;
  void set_timeout(std::chrono::milliseconds timeout);
  // True once.
  [[nodiscard]] bool first_waiting_send() { return !send_has_waited_.exchange(true); }
  void log(std::string_view line) const;

 private:
  Roster::Card open_device(const MakeBackend& make_backend);
  void connect();
  void open_network();
  void connect_nodes();
  void connect_as_replacement(Roster::Card card);
  void equip();
  void register_self();
  void resume();
  void settle_sms();
  void make_state();
  void make_mail();
  void change_deadline(std::optional<std::chrono::milliseconds> timeout, i32 more_hurrying);

  Membership membership_;
  GroupOptions options_;
  std::unique_ptr<backend::Backend> backend_;
  std::optional<Roster> roster_;
  std::optional<Fabric> fabric_;
  std::optional<Network> network_;
  std::optional<Door> door_;
  std::optional<Registration> replaced_;
  Eras eras_;
  std::atomic<bool> send_has_waited_ = false;
  i32 sharing_ = 1;
  backend::Capacity capacity_{};

  // In the device's memory, and this rank's alone.
  std::shared_ptr<backend::Region> state_;
  std::size_t state_bytes_ = 0;
  core::LaneState* lane_states_ = nullptr;
  core::Addresses* addresses_ = nullptr;
  core::LinkCounters* traffic_ = nullptr;
  u64* expert_picks_ = nullptr;
  u32* halted_ = nullptr;
  core::Standing* standings_ = nullptr;
  u64* attendance_ = nullptr;
  byte* zeros_ = nullptr;
  core::Tickets* tickets_ = nullptr;
  core::Map map_;

  std::shared_ptr<backend::Region> mail_memory_;
  Mail mail_;
  std::mutex deadline_mutex_;
  std::chrono::milliseconds timeout_ = options_.timeout;
  i32 hurrying_ = 0;  // threads whose wait was interrupted

  std::optional<Pool> pool_;
  Heap::Timeline table_timeline_ = std::make_shared<backend::Timeline>();  // of the placements
  std::optional<Lanes> lanes_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace ferry::runtime
