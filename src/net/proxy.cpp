#include "net/proxy.hpp"

#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <algorithm>
#include <utility>

namespace ferry::net {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeat = 100ms;
constexpr std::size_t kPingsABeat = 8;
// Closing gives up on a silent peer after this long.
constexpr auto kLongSilence = 3s;

}  // namespace

Proxy::Proxy(i32 rank, std::unique_ptr<Wire> wire, const std::vector<Remote>& remotes,
             std::span<const Greeting> porch, const Channel::Hooks& hooks, core::ParcelQueue& queue,
             std::function<void()> wake)
    : wire_(std::move(wire)),
      queue_(queue),
      wake_(std::move(wake)),
      porch_(porch),
      first_berth_(remotes.front().berth),
      by_rank_(porch.size()),
      is_busy_(porch.size()),
      next_fresh_(rank),
      next_awaited_(rank),
      bell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event"),
      vitals_(porch.size()) {
  lines_.reserve(remotes.size());
  for (const Remote& remote : remotes)
    by_rank_[remote.rank] = &lines_.emplace_back(rank, remote.rank, *wire_, remote.berth, hooks);
  queue_.proxy = this;
  queue_.rouse = [](void* proxy) {
    static_cast<Proxy*>(proxy)->nudged_ = true;
    static_cast<Proxy*>(proxy)->rouse();
  };
  // One write a row is four times slower than a write of a MiB.
  queue_.batch = std::min<u64>(64 * remotes.size(), core::ParcelQueue::kParcels / 4);
}

void Proxy::start(std::span<const Address> addresses,
                  const std::function<std::shared_ptr<void>()>& on_device) {
  const std::shared_ptr<void> held = on_device();
  for (Line& line : lines_) line.meet(addresses[line.rank()]);
  thread_ = std::thread([this, on_device] {
    const std::shared_ptr<void> held_by_thread = on_device();
    serve();
  });
}

Proxy::~Proxy() {
  if (!thread_.joinable()) return;
  flush(kLongSilence);
  {
    const std::lock_guard lock(mutex_);
    leaving_ = true;
    has_orders_ = true;
  }
  rouse();
  thread_.join();
}

i32 Proxy::await_contact(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  const auto unheard = [&] {
    return std::ranges::find_if(lines_, [&](const Line& line) { return !vitals_[line.rank()].heard; });
  };
  return changed_.wait_until(lock, deadline, [&] { return unheard() == lines_.end(); }) ? -1
                                                                                        : unheard()->rank();
}

void Proxy::post(u64& flag, u64 value) {
  {
    const std::lock_guard lock(mutex_);
    from_host_.push_back({&flag, value, {}});
    has_orders_ = true;
  }
  rouse();
}

void Proxy::await_posts() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return from_host_.empty(); });
}

i32 Proxy::flush(Clock::duration patience) {
  std::unique_lock lock(mutex_);
  const u64 mine = ++flushes_asked_;
  flush_asked_ = Clock::now();
  flush_patience_ = patience;
  has_orders_ = true;
  rouse();
  changed_.wait(lock, [&] { return flushes_done_ >= mine; });
  return unflushed_;
}

Vitals Proxy::vitals(i32 rank) const {
  const std::lock_guard lock(mutex_);
  return vitals_[rank];
}

bool Proxy::admit(i32 rank) {
  std::unique_lock lock(mutex_);
  if (!vitals_[rank].has_replacement()) return false;
  to_admit_ = rank;
  has_orders_ = true;
  rouse();
  changed_.wait(lock, [&] { return to_admit_ < 0; });
  return admitted_;
}

void Proxy::await_news_of(i32 rank) {
  std::unique_lock lock(mutex_);
  to_ping_ = rank;
  has_orders_ = true;
  rouse();
  const Vitals& vitals = vitals_[rank];
  const Clock::time_point asked = Clock::now();
  changed_.wait_until(lock, vitals.asked.value_or(asked) + 2 * Vitals::kSilence,
                      [&] { return vitals.heard > asked || !vitals.end.empty(); });
}

// The sleeper sets `asleep_` and then looks for work; whoever has left some then looks at `asleep_`.
void Proxy::rouse() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (asleep_.load(std::memory_order_relaxed) && asleep_.exchange(false)) ::eventfd_write(bell_.get(), 1);
}

void Proxy::serve() {
  ::prctl(PR_SET_NAME, "ferry-proxy");
  ::prctl(PR_SET_TIMERSLACK, 1000);
  // A CPU's calls need the core. A GPU's next call is rarely far off, and cannot wake this thread.
  const Clock::duration spin = wake_ ? 20us : 5ms;
  const std::function<void(u32)> landed = [this](u32 word) { land(word); };
  for (Clock::time_point active = now_; !over_; now_ = Clock::now()) {
    bool worked = wire_->poll(landed);
    if (std::exchange(flags_set_, false)) {
      active = now_;
      if (wake_) wake_();
    }
    if (is_to_take_parcels() && take_parcels()) active = now_;
    if (has_orders_.load(std::memory_order_relaxed) || now_ >= next_chores_) keep_house();
    worked |= send();
    if (worked) continue;
    if (now_ - active < spin) {
      std::this_thread::yield();
    } else {
      rest();
    }
  }
}

void Proxy::rest() {
  asleep_ = true;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  // Nothing says when a provider that has turned a write down will take it.
  auto time = std::chrono::ceil<std::chrono::microseconds>(next_chores_ - now_);
  if (!busy_.empty()) time = std::min(time, 500us);
  if (!wake_) time = std::min(time, 50us);
  if (!nudged_ && !has_orders_ && !over_) wire_->idle(bell_.get(), std::max(time, 0us));
  asleep_ = false;
  eventfd_t rings = 0;
  ::eventfd_read(bell_.get(), &rings);
}

bool Proxy::take_parcels() {
  const u64 first = taken_;
  for (; const std::optional<core::Parcel> parcel = core::unwrap(queue_, taken_); ++taken_) route(*parcel);
  if (taken_ != first) core::store_release(queue_.taken, taken_);
  return taken_ != first;
}

void Proxy::route(const core::Parcel& parcel) {
  const u64 berth_bytes = Berth::bytes(first_berth_.box_bytes);
  const u64 flag = reinterpret_cast<const byte*>(parcel.flag) - first_berth_.out;
  Line& line = lines_[flag / berth_bytes];
  if (line.is_over()) return;
  const core::Cargo& cargo = parcel.cargo;
  const byte* const data =
      static_cast<const byte*>(cargo.data) - (cargo.in_ring ? first_berth_.ring_shift : 0);
  // About as long as three writes take. A CPU's proxy sleeps, and could not keep the time.
  const Clock::duration patience = cargo.order == core::Order::patient && !wake_ ? 20us : 0us;
  line.channel().add({cargo.bytes == 0 ? 0 : (data - first_berth_.out) % berth_bytes,
                      static_cast<u32>(cargo.bytes), flag % berth_bytes, parcel.value, cargo.order,
                      cargo.in_ring, now_ + patience});
  attend(line);
}

void Proxy::land(u32 word) {
  const Immediate immediate = Immediate::of(word);
  Line* const line = immediate.source < std::ssize(by_rank_) ? by_rank_[immediate.source] : nullptr;
  if (line == nullptr) return;
  if (immediate.kind == Immediate::greeting) {
    const auto round = kHeartbeat * (porch_.size() / kPingsABeat);
    // A copy, since another greeting may be landing.
    line->hear(Greeting(porch_[immediate.source]), now_ + 1s + round);
  } else {
    if (!line->vitals().heard) next_chores_ = now_;  // Set-up waits for the first.
    flags_set_ |= line->take(immediate, now_);
  }
  attend(*line);
}

void Proxy::attend(Line& line) {
  if (is_busy_[line.rank()] || !line.has_work()) return;
  is_busy_[line.rank()] = true;
  busy_.push_back(&line);
}

bool Proxy::send() {
  bool posted = false;
  std::erase_if(busy_, [&](Line* line) {
    posted |= line->send();
    is_busy_[line->rank()] = line->has_work();
    return !is_busy_[line->rank()];
  });
  return posted;
}

// A beat costs the same in a group of any size. Ranks start at different lines, so each is pinged by some
// others in every beat, and what those find spreads through the calls.
void Proxy::beat() {
  next_beat_ = now_ + kHeartbeat;
  const auto ping_in_turn = [&](std::size_t& turn, auto is_due) {
    for (std::size_t seen = 0, pings = 0; seen < lines_.size() && pings < kPingsABeat; ++seen) {
      Line& line = lines_[turn++ % lines_.size()];
      if (line.is_over() || !is_due(line)) continue;
      line.ping(now_);
      ++pings;
    }
  };
  ping_in_turn(next_awaited_, [](const Line& line) { return line.is_awaited(); });
  ping_in_turn(next_fresh_, [&](const Line& line) {
    return !line.is_awaited() && line.vitals().heard < now_ - kHeartbeat / 2;
  });
}

void Proxy::keep_house() {
  const std::lock_guard lock(mutex_);
  has_orders_ = false;
  core::store_relaxed(queue_.rounds, core::load_relaxed(queue_.rounds) + 1);
  take_parcels();
  for (const core::Parcel& parcel : std::exchange(from_host_, {})) route(parcel);
  if (to_admit_ >= 0) admitted_ = by_rank_[std::exchange(to_admit_, -1)]->admit();

  if (to_ping_ >= 0) by_rank_[std::exchange(to_ping_, -1)]->ping(now_);
  if (now_ >= next_beat_) beat();

  const bool flushes = flushes_done_ != flushes_asked_;
  bool flushed = true;
  i32 unflushed = -1;
  for (Line& line : lines_) {
    line.look_after(now_);
    const std::optional<Clock::time_point> heard = (vitals_[line.rank()] = line.vitals()).heard;
    Channel& channel = line.channel();
    if (line.is_over() || !channel.is_flushed()) unflushed = line.rank();
    if (line.is_over()) continue;

    const bool owed =
        !channel.is_flushed() && heard && now_ - std::max(*heard, flush_asked_) < flush_patience_;
    flushed &= !owed;
    if (channel.owes_receipt()) channel.say(Immediate::receipt);
    if (flushes && owed) channel.say(Immediate::ping);
    if (leaving_ && heard && !said_farewell_) channel.say(Immediate::farewell);
    attend(line);
  }
  if (flushes) unflushed_ = unflushed;
  if (flushed) flushes_done_ = flushes_asked_;
  // A farewell only saves the peers some time, so it is not waited for.
  if (leaving_) over_ = std::exchange(said_farewell_, true);
  next_chores_ = now_ + (leaving_ || (flushes && !flushed) ? 1ms : 20ms);
  changed_.notify_all();
}

}  // namespace ferry::net
