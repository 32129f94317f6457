#include "runtime/roster.hpp"

#include <algorithm>

namespace ferry::runtime {

namespace {

void check_option(const char* name, auto value, decltype(value) least, decltype(value) most) {
  if (value < least || value > most)
    throw InvalidArgument(fmt::format("{} is {}; it must be from {} to {}", name, value, least, most));
}

}  // namespace

void check_timeout(std::chrono::milliseconds timeout) {
  check_option("timeout (ms)", timeout.count(), 1, std::chrono::milliseconds(std::chrono::days(365)).count());
}

void check_options(const GroupOptions& options) {
  constexpr std::size_t kTebibyte = std::size_t{1} << 40;
  check_option("lanes", options.lanes, 1, core::kMaxLanes);
  check_option("staging_bytes", options.staging_bytes, 0, kTebibyte / 4);
  check_option("pool_bytes", options.pool_bytes, 0, kTebibyte);
  check_option("sms", options.sms, 0, 1024);
  check_timeout(options.timeout);
}

Roster::Card Roster::card_of(const GroupOptions& options, const backend::Backend& backend) {
  return {.process = os::Identity::mine(),
          .hardware = backend.hardware(),
          .device = options.device,
          .force_host_windows = options.force_host_windows,
          .allow_slower_link = options.allow_slower_link,
          .lanes = options.lanes,
          .staging_bytes = options.staging_bytes,
          .pool_bytes = round_up(options.pool_bytes, backend::kGranule),
          .nonce = os::random_word()};
}

Roster::Roster(i32 rank, std::vector<Card> cards) : rank_(rank), cards_(std::move(cards)) {
  const Card& first = cards_.front();
  for (i32 other = 1; other < std::ssize(cards_); ++other) {
    const Card& card = cards_[other];
    const auto fail = [&](const std::string& what) {
      throw InvalidArgument(fmt::format("ferry: rank {}: set-up failed: rank {} {}", rank, other, what),
                            other);
    };
    const auto same = [&](const char* name, auto theirs, auto ours) {
      if (theirs != ours)
        fail(fmt::format("has {} {}, and rank 0 has {}; they must agree", name, theirs, ours));
    };
    const auto device = [](const Card& of) {
      return std::string_view(of.device == Device::cpu ? "cpu" : "cuda");
    };
    if (card.process.boot != first.process.boot)
      fail("is on another machine than rank 0; a group lives on one");
    same("device", device(card), device(first));
    same("lanes", card.lanes, first.lanes);
    same("staging_bytes", card.staging_bytes, first.staging_bytes);
  }
}

i32 Roster::sharing() const {
  return static_cast<i32>(std::count_if(cards_.begin(), cards_.end(), [&](const Card& card) {
    return card.hardware.identity == cards_[rank_].hardware.identity;
  }));
}

std::vector<i32> Roster::sibling_devices() const {
  std::vector<i32> ordinals;
  for (i32 rank = 0; rank < std::ssize(cards_); ++rank) {
    const i32 ordinal = cards_[rank].hardware.ordinal;
    if (in_this_process(rank) && ordinal != cards_[rank_].hardware.ordinal &&
        std::find(ordinals.begin(), ordinals.end(), ordinal) == ordinals.end()) {
      ordinals.push_back(ordinal);
    }
  }
  return ordinals;
}

std::vector<os::Process> Roster::processes() const {
  std::vector<os::Process> all;
  all.reserve(cards_.size());
  for (const Card& card : cards_) {
    const bool visible = card.process.pid_namespace == cards_[rank_].process.pid_namespace;
    all.push_back(visible ? os::Process(card.process.pid) : os::Process());
  }
  return all;
}

std::vector<Link> Roster::links(const backend::Backend& backend) const {
  std::vector<Link> all = backend.links();
  const auto any = [&](auto wish) { return std::any_of(cards_.begin(), cards_.end(), wish); };
  if (any([](const Card& card) { return card.force_host_windows; })) return {all.back()};
  if (any([](const Card& card) { return !card.allow_slower_link; })) return {all.front()};
  return all;
}

}  // namespace ferry::runtime
