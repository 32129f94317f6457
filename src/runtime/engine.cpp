#include "runtime/engine.hpp"

#include <algorithm>

#include "runtime/environment.hpp"
#include "runtime/messages.hpp"

namespace ferry::runtime {
namespace {

void check_membership(const Membership& membership) {
  if (membership.ranks < 1 || membership.ranks > core::kMaxRanks || membership.rank < 0 ||
      membership.rank >= membership.ranks) {
    throw InvalidArgument(fmt::format("ferry: there is no rank {} among {}; a group has 1 to {} ranks",
                                      membership.rank, membership.ranks, core::kMaxRanks));
  }
  if (membership.ranks > 1 && !membership.all_gather && !membership.replaces) {
    throw InvalidArgument("ferry: a group of several ranks needs an all_gather; see ferry::rendezvous");
  }
}

std::vector<Network::Introduction> introductions_of(const std::vector<Registration>& ranks) {
  std::vector<Network::Introduction> all(ranks.size());
  std::ranges::transform(ranks, all.begin(), &Registration::network);
  return all;
}

}  // namespace

Engine::Engine(Membership membership, GroupOptions options, const MakeBackend& make_backend)
    : membership_(std::move(membership)), options_(with_environment(std::move(options))) {
  check_membership(membership_);
  if (!options_.log) options_.log = log_to_standard_error;

  if (membership_.replaces) {
    connect_as_replacement(open_device(make_backend));
  } else {
    roster_.emplace(rank(), gather(membership_, [&] { return open_device(make_backend); }));
    connect();
    if (roster_->spans_nodes()) connect_nodes();
    together(membership_, [&] {
      equip();
      if (door_) register_self();
    });
  }
  if (!options_.interrupted) return;
  backend_->set_interrupts({[this] { return interrupted(); },
                            [this](bool hurry) { change_deadline(std::nullopt, hurry ? 1 : -1); }});
}

Engine::~Engine() { backend_->drain(); }

Roster::Card Engine::open_device(const MakeBackend& make_backend) {
  check_options(options_);
  backend_ = make_backend(options_);
  if (backend_->in_capture(options_.stream)) {
    throw InvalidArgument(
        "a group cannot be built during CUDA graph capture; build it first, and then capture its calls");
  }
  return Roster::card_of(options_, *backend_);
}

// It takes the store's word for the others, and needs none of them to be listening.
void Engine::connect_as_replacement(Roster::Card card) {
  const std::vector<Registration> others = registrations(membership_);
  const Registration& lost = others[rank()];
  card.nonce = lost.card.nonce;
  Roster::check_replacement(rank(), card, lost.card);
  std::vector<Roster::Card> cards;
  std::vector<int> nodes;
  for (const Registration& other : others) {
    cards.push_back(&other == &lost ? card : other.card);
    nodes.push_back(other.node);
  }
  roster_.emplace(rank(), std::move(cards), std::move(nodes));
  fabric_.emplace(membership_, *roster_, *backend_, lost.link, lost.streaming_bytes);
  if (roster_->spans_nodes()) {
    open_network();
    network_->check_providers(introductions_of(others));
  }
  equip();

  // It would write over this rank's part of every window. A child of it may keep its door open.
  if (const Liveness liveness = roster_->process_of(lost.card.process).liveness();
      os::is_bound(lost.door.address()) && liveness != Liveness::dead) {
    throw_invalid(rank(), fmt::format("process {} still has this rank; end it before it is replaced",
                                      lost.card.process.pid));
  }
  // Each of two replacements writes before it reads, so at least one finds the other.
  replaced_ = lost;
  register_self();
  const std::vector<Registration> latest = registrations(membership_);
  for (i32 peer = 0; peer < ranks(); ++peer) {
    if (peer != rank() && !roster_->is_remote(peer)) door_->knock(peer, latest[peer].door);
  }
  if (network_) network_->start(introductions_of(latest));
  eras_.newcomer = true;
}

void Engine::withdraw() noexcept try {
  if (replaced_ && door_ && registrations(membership_)[rank()].door.name == door_->contact().name)
    register_rank(membership_, *replaced_);
} catch (...) {  // NOLINT(bugprone-empty-catch): why it was not let in matters more
}

bool Engine::is_elsewhere(i32 rank) const {
  return !reaches(rank) && !(*roster_)[rank].process.is_beside((*roster_)[this->rank()].process);
}

void Engine::equip() {
  sharing_ = roster_->sharing();
  settle_sms();
  make_state();
  make_mail();
  pool_.emplace(*backend_, *fabric_, (*roster_)[rank()].pool_bytes,
                [this](std::string_view line) { log(line); });
  lanes_.emplace(rank(), options_.lanes);
  watchdog_.emplace(rank(), mail_, Lookout(*roster_, rank(), network_ ? &network_->proxy() : nullptr),
                    Recorder(*backend_, (*roster_)[0].nonce, lane(0)), options_);
  if (!masks()) return;
  start_era(0);
  if (membership_.store.set) door_.emplace(rank(), fabric_->window_memory());
}

void Engine::register_self() {
  register_rank(membership_, {(*roster_)[rank()], roster_->nodes()[rank()], door_->contact(),
                              network_ ? network_->introduction() : Network::Introduction{}, link(),
                              layout().streaming_bytes()});
}

void Engine::connect() {
  const Roster& roster = *roster_;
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

void Engine::open_network() {
  network_.emplace(rank(), *roster_, *backend_, layout(), fabric_->window(), options_);
}

void Engine::connect_nodes() {
  const std::vector<Network::Introduction> peers = gather(membership_, [&] {
    open_network();
    return network_->introduction();
  });
  network_->check_providers(peers);
  together(membership_, [&] { network_->start(peers); });
  together(membership_, [&] {
    network_->await_contact(std::max<std::chrono::milliseconds>(options_.timeout, std::chrono::seconds(5)));
  });
}

void Engine::settle_sms() {
  // Between nodes, it is the way to the host's memory that is to be filled. More blocks only queue up to read
  // it.
  const bool spans_nodes = roster_->spans_nodes();
  capacity_ = backend_->capacity(spans_nodes ? backend_->links().back() : link(), sharing_, spans_nodes);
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
  const std::size_t picks = section(sizeof(u64) * kMaxExperts);
  const std::size_t halted = section(sizeof(u32));
  const std::size_t tickets = section(sizeof(core::Tickets));
  const std::vector<core::Whereabouts> whereabouts = roster_->whereabouts();
  const std::size_t map = section(std::span(whereabouts).size_bytes());
  const std::size_t standings = section(masks() ? sizeof(core::Standing) * ranks() : 0);
  const std::size_t attendance = section(masks() ? sizeof(u64) * ranks() * options_.lanes : 0);
  const std::size_t zeros = section(masks() ? core::kZeroBytes : 0);

  state_bytes_ = round_up(bytes, backend::kGranule);
  state_ = backend_->reserve(backend_->links().front(), state_bytes_, {});
  state_->back(0, state_bytes_);
  backend_->zero(state_->base(), bytes);
  lane_states_ = reinterpret_cast<core::LaneState*>(state_->base() + lanes);
  addresses_ = reinterpret_cast<core::Addresses*>(state_->base() + addresses);
  traffic_ = reinterpret_cast<core::LinkCounters*>(state_->base() + traffic);
  expert_picks_ = reinterpret_cast<u64*>(state_->base() + picks);
  halted_ = reinterpret_cast<u32*>(state_->base() + halted);
  tickets_ = reinterpret_cast<core::Tickets*>(state_->base() + tickets);
  if (masks()) {
    standings_ = reinterpret_cast<core::Standing*>(state_->base() + standings);
    attendance_ = reinterpret_cast<u64*>(state_->base() + attendance);
    zeros_ = state_->base() + zeros;
  }
  if (!whereabouts.empty()) {
    backend_->copy(state_->base() + map, whereabouts.data(), std::span(whereabouts).size_bytes());
    map_ = {reinterpret_cast<core::Whereabouts*>(state_->base() + map), roster_->neighbors(rank()),
            roster_->map_name()};
  }

  std::vector<core::Addresses> table(ranks());
  for (i32 peer = 0; peer < ranks(); ++peer) table[peer] = this->addresses(peer);
  backend_->copy(addresses_, table.data(), std::span(table).size_bytes());
}

void Engine::make_mail() {
  const auto lanes = static_cast<std::size_t>(options_.lanes);
  const auto peers = static_cast<std::size_t>(ranks());
  const std::size_t losses = masks() ? peers : 0;
  const std::size_t bytes = sizeof(core::Mailbox) * lanes + sizeof(core::Loss) * losses +
                            sizeof(core::Sighting) * peers + sizeof(u32) * (peers + 1);
  const auto mapped = round_up<std::size_t>(bytes, 64 << 10);
  mail_memory_ = backend_->reserve_on_host(mapped);
  mail_memory_->back(0, mapped);
  mail_.boxes = {reinterpret_cast<core::Mailbox*>(mail_memory_->base()), lanes};
  mail_.losses = {reinterpret_cast<core::Loss*>(mail_.boxes.data() + lanes), losses};
  mail_.sightings = {reinterpret_cast<core::Sighting*>(mail_.losses.data() + losses), peers};
  mail_.dead = {reinterpret_cast<u32*>(mail_.sightings.data() + peers), peers + 1};
  change_deadline(std::nullopt, 0);
}

bool Engine::interrupted() const {
  try {
    return options_.interrupted && options_.interrupted();
  } catch (...) {  // nothing may unwind through a running call
    return true;
  }
}

std::chrono::milliseconds Engine::timeout() {
  const std::lock_guard lock(deadline_mutex_);
  return timeout_;
}

void Engine::set_timeout(std::chrono::milliseconds timeout) {
  try {
    check_timeout(timeout);
  } catch (const InvalidArgument& error) {
    throw_invalid(rank(), error.what());
  }
  change_deadline(timeout, 0);
}

void Engine::change_deadline(std::optional<std::chrono::milliseconds> timeout, i32 more_hurrying) {
  const std::lock_guard lock(deadline_mutex_);
  timeout_ = timeout.value_or(timeout_);
  hurrying_ += more_hurrying;
  const u64 limit = hurrying_ > 0 ? 0 : std::chrono::nanoseconds(timeout_).count();
  for (core::Mailbox& mailbox : mail_.boxes) core::store_relaxed(mailbox.timeout_ns, limit);
}

Pool& Engine::pool() {
  pool_->quarantine(watchdog_->halted());
  return *pool_;
}

core::Lane Engine::lane(i32 index) const {
  return {.index = index,
          .count = options_.lanes,
          .rank = rank(),
          .ranks = ranks(),
          .layout = layout(),
          .window = fabric_->window(),
          .peers = addresses_,
          .state = lane_states_ + index,
          .halted = halted_,
          .traffic = traffic_,
          .expert_picks = expert_picks_,
          .mailbox = &mail_.boxes[index],
          .dead = mail_.dead.data(),
          .sightings = mail_.sightings.data(),
          .standings = standings_,
          .attendance = masks() ? attendance_ + i64{index} * ranks() : nullptr,
          .losses = mail_.losses.data(),
          .zeros = zeros_,
          .parcels = network_ ? &network_->queue() : nullptr,
          .tickets = tickets_,
          .ring_shift = network_ ? network_->ring_shift() : 0,
          .map = map_};
}

core::Addresses Engine::addresses(i32 peer) const {
  return roster_->is_remote(peer) ? network_->addresses(peer) : fabric_->addresses(peer);
}

void Engine::tell(i32 peer, u64& flag, u64 value) {
  roster_->is_remote(peer) ? network_->proxy().post(flag, value) : backend_->poke(flag, value);
}

MemoryUse Engine::memory() const {
  MemoryUse use{.staging = fabric_->window_bytes() + state_bytes_ + (network_ ? network_->bytes() : 0)};
  pool_->report(use);
  return use;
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
  if (network_) together(membership_, [&] { network_->flush(timeout()); });
  together(membership_, [&] {
    for (i32 index = 0; index < options_.lanes; ++index) {
      u64 sequence = 0;
      for (const Sequences& sequences : reached) sequence = std::max(sequence, sequences.at(index) + 1);
      backend_->copy(&lane_states_[index].sequence, &sequence, sizeof sequence);
      for (i32 peer = 0; peer < ranks(); ++peer) {
        byte* const box = addresses(peer).in + index * layout().box_bytes();
        backend_->poke(core::WindowLayout::milestone(box, core::Milestone::finished), sequence);
        backend_->poke(core::WindowLayout::milestone(box, core::Milestone::halted), 0);
      }
    }
    resume();
  });
}

void Engine::resume() {
  backend_->zero(halted_, sizeof(u32));
  pool_->reclaim();
  lanes_->drop_pending();
  watchdog_->clear();
}

bool Engine::has_replacement(i32 rank) const {
  return roster_->is_remote(rank) ? network_->proxy().vitals(rank).has_replacement()
                                  : door_ && door_->has_knocked(rank);
}

bool Engine::admit(i32 rank) {
  if (roster_->is_remote(rank)) {
    if (!network_->proxy().admit(rank)) return false;
    watchdog_->watch(rank, {});
    return true;
  }
  const std::optional<Door::Arrival> arrival = door_ ? door_->take(rank) : std::nullopt;
  if (!arrival) return false;
  fabric_->replace_window(rank, arrival->window);
  const core::Addresses addresses = fabric_->addresses(rank);
  backend_->copy(addresses_ + rank, &addresses, sizeof addresses);
  watchdog_->watch(rank, arrival->process);
  return true;
}

void Engine::start_era(u64 era) {
  // The era's calls set the flags that a rejoin has set, and none may go back.
  if (network_) network_->proxy().await_posts();
  const u64 sequence = era * core::kCallsAnEra;
  const auto name = static_cast<i32>(((*roster_)[0].nonce % INT32_MAX + era) % INT32_MAX + 1);
  for (i32 index = 0; index < options_.lanes; ++index) {
    backend_->copy(&lane_states_[index].sequence, &sequence, sizeof sequence);
    backend_->copy(&lane_states_[index].unread, &sequence, sizeof sequence);
    backend_->copy(&lane_states_[index].era, &name, sizeof name);
  }
  eras_.settled = era;
  eras_.newcomer = false;
  resume();
}

void Engine::log(std::string_view line) const {
  options_.log(fmt::format("ferry: rank {}: {}", rank(), line));
}

}  // namespace ferry::runtime
