#include "runtime/engine.hpp"

#include <algorithm>

#include "runtime/messages.hpp"

namespace ferry::runtime {
namespace {

void check_membership(const Membership& membership) {
  if (membership.ranks < 1 || membership.ranks > core::kMaxRanks || membership.rank < 0 ||
      membership.rank >= membership.ranks) {
    throw InvalidArgument(fmt::format("ferry: there is no rank {} among {}; a group has 1 to {} ranks",
                                      membership.rank, membership.ranks, core::kMaxRanks));
  }
  if (membership.ranks > 1 && !membership.all_gather) {
    throw InvalidArgument("ferry: a group of several ranks needs an all_gather; see ferry::rendezvous");
  }
}

}  // namespace

Engine::Engine(Membership membership, GroupOptions options, const MakeBackend& make_backend)
    : membership_(std::move(membership)), options_(std::move(options)) {
  check_membership(membership_);
  if (!options_.log) options_.log = log_to_standard_error;

  const Roster roster(rank(), gather(membership_, [&] {
                        check_options(options_);
                        backend_ = make_backend(options_);
                        if (backend_->in_capture(options_.stream)) {
                          throw InvalidArgument(
                              "a group cannot be built during CUDA graph capture; build it first, and then "
                              "capture its calls");
                        }
                        return Roster::card_of(options_, *backend_);
                      }));
  sharing_ = roster.sharing();
  connect(roster);
  together(membership_, [&] {
    settle_sms();
    make_state();
    pool_.emplace(*backend_, *fabric_, roster[rank()].pool_bytes,
                  [this](std::string_view line) { log(line); });
    lanes_.emplace(rank(), options_.lanes);
    watchdog_.emplace(rank(), mailboxes_, options_);
  });
  if (!options_.interrupted) return;
  const auto ask = [this] {
    try {
      return options_.interrupted();
    } catch (...) {  // nothing may unwind through a running call
      return true;
    }
  };
  backend_->set_interrupts(
      {ask, [this](bool hurry) { set_deadline(hurry ? std::chrono::milliseconds(0) : options_.timeout); }});
}

Engine::~Engine() { backend_->drain(); }

void Engine::connect(const Roster& roster) {
  const std::vector<Link> links = roster.links(*backend_);
  for (std::size_t i = 0; !fabric_; ++i) {
    try {
      fabric_.emplace(membership_, roster, *backend_, links[i], options_.timeout);
    } catch (const SystemError& error) {
      if (i + 1 == links.size()) throw;
      log(fmt::format("falling back from {} to {} ({})", name_of(links[i]), name_of(links[i + 1]),
                      error.what()));
    }
  }
}

void Engine::settle_sms() {
  capacity_ = backend_->capacity(link(), sharing_);
  if (default_sms() > capacity_.fair_share) {
    throw InvalidArgument(
        fmt::format("{} ranks share its device and must all run at once, which leaves each {} SMs, not {}",
                    sharing_, capacity_.fair_share, default_sms()));
  }
}

void Engine::make_state() {
  std::size_t bytes = 0;
  const auto section = [&](std::size_t size) {
    return std::exchange(bytes, bytes + round_up<std::size_t>(size, 128));
  };
  const std::size_t lanes = section(sizeof(core::LaneState) * options_.lanes);
  const std::size_t addresses = section(sizeof(core::Addresses) * ranks());
  const std::size_t traffic = section(sizeof(core::LinkCounters) * ranks());
  const std::size_t halted = section(sizeof(u32));

  state_bytes_ = round_up(bytes, backend::kGranule);
  state_ = backend_->reserve(backend_->links().front(), state_bytes_, {});
  state_->back(0, state_bytes_);
  backend_->zero(state_->base(), bytes);
  lane_states_ = reinterpret_cast<core::LaneState*>(state_->base() + lanes);
  addresses_ = reinterpret_cast<core::Addresses*>(state_->base() + addresses);
  traffic_ = reinterpret_cast<core::LinkCounters*>(state_->base() + traffic);
  halted_ = reinterpret_cast<u32*>(state_->base() + halted);

  std::vector<core::Addresses> table(ranks());
  for (i32 peer = 0; peer < ranks(); ++peer) table[peer] = fabric_->addresses(peer);
  backend_->copy(addresses_, table.data(), std::span(table).size_bytes());

  const auto mail_bytes = round_up<std::size_t>(sizeof(core::Mailbox) * options_.lanes, 64 << 10);
  mail_ = backend_->reserve_on_host(mail_bytes);
  mail_->back(0, mail_bytes);
  mailboxes_ = {reinterpret_cast<core::Mailbox*>(mail_->base()), static_cast<std::size_t>(options_.lanes)};
  set_deadline(options_.timeout);
}

void Engine::set_deadline(std::chrono::nanoseconds timeout) {
  for (core::Mailbox& mailbox : mailboxes_)
    core::store_relaxed(mailbox.timeout_ns, static_cast<u64>(timeout.count()));
}

Pool& Engine::pool() {
  pool_->quarantine(watchdog_->halted());
  return *pool_;
}

core::Lane Engine::lane(i32 index) const {
  return {.index = index,
          .rank = rank(),
          .ranks = ranks(),
          .layout = layout(),
          .window = fabric_->addresses(rank()).window + index * layout().bytes(),
          .peers = addresses_,
          .state = lane_states_ + index,
          .halted = halted_,
          .traffic = traffic_,
          .mailbox = &mailboxes_[index]};
}

MemoryUse Engine::memory() const {
  MemoryUse use{.staging = fabric_->window_bytes() + state_bytes_};
  pool_->report(use);
  return use;
}

std::vector<Traffic> Engine::traffic() const {
  static_assert(sizeof(Traffic) == sizeof(core::LinkCounters));
  std::vector<Traffic> traffic(ranks());
  backend_->copy(traffic.data(), traffic_, std::span(traffic).size_bytes());
  return traffic;
}

// Lanes go on from a sequence number beyond any that a rank has used, so no stale flag can match.
void Engine::reset() {
  using Sequences = std::array<u64, core::kMaxLanes>;
  // Once a rank's device is idle it writes nothing more, so the first round is a fence for all of them.
  const std::vector<Sequences> reached = gather(membership_, [&] {
    backend_->wait_for_device();
    Sequences sequences{};
    for (i32 index = 0; index < options_.lanes; ++index) {
      backend_->copy(&sequences.at(index), &lane_states_[index].sequence, sizeof(u64));
    }
    return sequences;
  });
  together(membership_, [&] {
    for (i32 index = 0; index < options_.lanes; ++index) {
      u64 sequence = 0;
      for (const Sequences& sequences : reached) sequence = std::max(sequence, sequences.at(index) + 1);
      const std::vector<u64> finished(ranks(), sequence);
      backend_->copy(&lane_states_[index].sequence, &sequence, sizeof sequence);
      backend_->copy(&layout().milestone(lane(index).window, core::Milestone::finished, 0), finished.data(),
                     std::span(finished).size_bytes());
    }
    backend_->zero(halted_, sizeof(u32));
    pool_->reclaim();
    lanes_->drop_pending();
    watchdog_->clear();
  });
}

void Engine::log(std::string_view line) const {
  options_.log(fmt::format("ferry: rank {}: {}", rank(), line));
}

}  // namespace ferry::runtime
