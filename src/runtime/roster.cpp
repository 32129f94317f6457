#include "runtime/roster.hpp"

#include <algorithm>

#include "runtime/messages.hpp"

namespace ferry::runtime {

namespace {

void check_option(const char* name, auto value, decltype(value) least, decltype(value) most) {
  if (value < least || value > most)
    throw InvalidArgument(fmt::format("{} is {}; it must be from {} to {}", name, value, least, most));
}

// In words that follow the name of the rank that has `card`. Empty if they agree.
std::string disagreement(const Roster::Card& card, const Roster::Card& other, std::string_view other_name) {
  const auto settings = [](const Roster::Card& of) {
    return std::array<std::pair<std::string_view, std::string>, 5>{
        {{"device", of.device == Device::cpu ? "cpu" : "cuda"},
         {"on_loss", of.masks ? "mask" : "fail"},
         {"once_a_node", of.once_a_node ? "true" : "false"},
         {"lanes", std::to_string(of.lanes)},
         {"staging_bytes", std::to_string(of.staging_bytes)}}};
  };
  const auto theirs = settings(card);
  const auto ours = settings(other);
  const auto [their, our] = std::ranges::mismatch(theirs, ours);
  if (their == theirs.end()) return {};
  return fmt::format("has {} {}, and {} has {}; they must agree", their->first, their->second, other_name,
                     our->second);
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
  check_option("on_loss", static_cast<int>(options.on_loss), 0, 1);
  check_timeout(options.timeout);
}

Roster::Card Roster::card_of(const GroupOptions& options, const backend::Backend& backend) {
  return {.process = os::Identity::mine(),
          .host = Text<72>(options.node.empty() ? os::host_name() : options.node),
          .node = options.node.empty() ? 0 : std::hash<std::string>()(options.node) | 1U,
          .hardware = backend.hardware(),
          .device = options.device,
          .force_host_windows = options.force_host_windows,
          .allow_slower_link = options.allow_slower_link,
          .masks = options.on_loss == OnLoss::mask,
          .once_a_node = options.once_a_node,
          .lanes = options.lanes,
          .staging_bytes = options.staging_bytes,
          // A mapping cannot be taken back from a masked rank, which may wake and write.
          .pool_bytes = options.on_loss == OnLoss::mask ? 0 : round_up(options.pool_bytes, backend::kGranule),
          .nonce = os::random_word()};
}

void Roster::check_replacement(i32 rank, const Card& card, const Card& lost) {
  if (const std::string what = disagreement(card, lost, "its group"); !what.empty())
    throw_invalid(rank, "set-up failed: the replacement " + what);
}

Roster::Roster(i32 rank, std::vector<Card> cards, std::vector<int> nodes)
    : rank_(rank), cards_(std::move(cards)), nodes_(std::move(nodes)) {
  if (nodes_.empty()) find_nodes();
  for (i32 other = 1; other < std::ssize(cards_); ++other) {
    if (const std::string what = disagreement(cards_[other], cards_.front(), "rank 0"); !what.empty())
      throw InvalidArgument(fmt::format("ferry: rank {}: set-up failed: rank {} {}", rank, other, what),
                            other);
  }
}

void Roster::find_nodes() {
  std::vector<i32> firsts;
  for (i32 rank = 0; rank < ranks(); ++rank) {
    const Card& card = cards_[rank];
    const auto first = std::ranges::find_if(firsts, [&](i32 other) {
      return card.node == cards_[other].node &&
             (card.node != 0 || card.process.is_beside(cards_[other].process));
    });
    nodes_.push_back(static_cast<int>(first - firsts.begin()));
    if (first == firsts.end()) {
      firsts.push_back(rank);
    } else if (!card.process.is_beside(cards_[*first].process)) {
      throw InvalidArgument(
          fmt::format("ferry: rank {}: set-up failed: rank {} calls its node {}, as rank {} does on another "
                      "machine or in another network namespace; see FERRY_NODE",
                      rank_, rank, node_name(rank), *first),
          rank);
    }
  }
}

i32 Roster::neighbors(i32 rank, i32 end) const {
  return static_cast<i32>(std::count(nodes_.begin(), nodes_.begin() + std::min(end, ranks()), nodes_[rank]));
}

bool Roster::sums_by_node() const {
  return cards_[rank_].once_a_node && spans_nodes() && std::ranges::max(nodes_) + 1 < ranks();
}

std::vector<core::Whereabouts> Roster::whereabouts() const {
  if (!sums_by_node()) return {};
  std::vector<std::vector<i16>> members(std::ranges::max(nodes_) + 1);
  for (i32 rank = 0; rank < ranks(); ++rank) members[nodes_[rank]].push_back(static_cast<i16>(rank));
  // Among the ranks of `node` if `rank` is one, and otherwise among the rest.
  const auto place_for = [&](i32 rank, int node) {
    const auto below = std::ranges::lower_bound(members[node], rank) - members[node].begin();
    return static_cast<i16>(nodes_[rank] == node ? below : rank - below);
  };
  const auto gateway = [&](i32 rank, int node) {
    const std::vector<i16>& there = members[node];
    return nodes_[rank] == node || there.size() == 1 ? core::kNoRank
                                                     : there[place_for(rank, node) % there.size()];
  };
  std::vector<core::Whereabouts> all(ranks());
  const int here = nodes_[rank_];
  for (i32 rank = 0; rank < ranks(); ++rank)
    all[rank] = {static_cast<i16>(nodes_[rank]), place_for(rank, here), gateway(rank_, nodes_[rank]),
                 gateway(rank, here)};
  return all;
}

i32 Roster::map_name() const {
  if (!sums_by_node() || cards_[rank_].masks) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(nodes_.data()), std::span(nodes_).size_bytes());
  return static_cast<i32>(std::hash<std::string_view>()(bytes) | 1U);
}

bool Roster::on_one_machine() const {
  return std::ranges::all_of(cards_,
                             [&](const Card& card) { return card.process.is_beside(cards_[0].process); });
}

i32 Roster::sharing() const {
  return static_cast<i32>(std::count_if(cards_.begin(), cards_.end(), [&](const Card& card) {
    return card.process.boot == cards_[rank_].process.boot &&
           card.hardware.identity == cards_[rank_].hardware.identity;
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

os::Process Roster::process_of(const os::Identity& identity) const {
  const os::Identity& mine = cards_[rank_].process;
  const bool visible = identity.boot == mine.boot && identity.pid_namespace == mine.pid_namespace;
  return visible ? os::Process(identity.pid) : os::Process();
}

std::vector<Link> Roster::links(const backend::Backend& backend) const {
  std::vector<Link> all = backend.links();
  const auto any = [&](auto wish) { return std::any_of(cards_.begin(), cards_.end(), wish); };
  if (any([](const Card& card) { return card.force_host_windows; })) return {all.back()};
  if (any([](const Card& card) { return !card.allow_slower_link; })) return {all.front()};
  return all;
}

}  // namespace ferry::runtime
