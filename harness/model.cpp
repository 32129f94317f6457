#include "harness/model.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "harness/numbers.hpp"

namespace ferry::harness {
namespace {

constexpr std::int64_t kSlices = 65521;
enum Kind : std::uint8_t { kRow, kScales, kWeight, kResult, kResultWeight, kPickValue, kBias };

}  // namespace

Model::Model(const Scenario& scenario, int rank, std::vector<int> nodes)
    : scenario_(scenario), rank_(rank), nodes_(std::move(nodes)), owners_(scenario.owners) {
  const int ranks = scenario.ranks();
  // A node of one rank rounds what is rounded already.
  if (nodes_.empty() || std::ranges::max(nodes_) == 0) {
    nodes_.resize(ranks);
    std::iota(nodes_.begin(), nodes_.end(), 0);
  }
  for (int owner = 0; scenario.owners.empty() && owner < ranks; ++owner) {
    owners_.insert(owners_.end(), scenario.experts / ranks + (owner < scenario.experts % ranks ? 1 : 0),
                   owner);
  }
  std::vector<int> held(ranks);
  for (const int owner : owners_) local_ids_.push_back(held[owner]++);
  counts_.resize(held[rank]);
  for (int source = 0; source < ranks; ++source) {
    if (scenario.fate(source) == Fate::absent) continue;
    for (const std::int64_t id : scenario.ids[source]) {
      if (owner(id) == rank) ++counts_[local_ids_[id]];
    }
  }

  noise_.resize(kSlices + std::max(scenario.row_bytes(), scenario.scale_bytes()));
  for (std::int64_t i = 0; i < std::ssize(noise_); ++i) noise_[i] = static_cast<std::byte>(hash({i}));
  const Type type = scenario.sum_type;
  numbers_.resize(kSlices + scenario.sum_columns());
  encoded_numbers_.resize(numbers_.size() * size_of(type));
  for (std::int64_t i = 0; i < std::ssize(numbers_); ++i) {
    const std::uint64_t noise = hash({i});
    // Several binades, so that the order of a sum shows in its bits.
    const float ordinary = (unit(noise) - 0.5F) * static_cast<float>(1U << (noise % 6));
    const auto bits = scenario.any_bits ? static_cast<std::uint32_t>(noise >> (64 - 8 * size_of(type)))
                                        : bits_of(ordinary, type);
    numbers_[i] = value_of(bits, type);
    std::memcpy(&encoded_numbers_[i * size_of(type)], &bits, size_of(type));
  }
}

bool Model::answered(std::int64_t id, bool with_ranks_lost_midway) const {
  const Fate fate = id < 0 ? Fate::absent : scenario_.fate(owner(id));
  return fate == Fate::present || (fate == Fate::midway && with_ranks_lost_midway);
}

std::int64_t Model::key(std::int64_t kind, int source, int token, int k) const {
  const std::int64_t seed = scenario_.seeds.empty() ? scenario_.seed : scenario_.seeds[source];
  return static_cast<std::int64_t>(hash({seed, kind, source, token, k}) % kSlices);
}

int Model::result_key(int source, int token, int k) const {
  return scenario_.layout == Layout::compact ? owner(scenario_.id(source, token, k)) : k;
}

std::span<const std::byte> Model::encoded(std::int64_t offset) const {
  return std::span(encoded_numbers_).subspan(offset * size_of(scenario_.sum_type), scenario_.sum_bytes());
}

std::span<const std::byte> Model::row(int source, int token) const {
  return std::span(noise_).subspan(key(kRow, source, token, 0), scenario_.row_bytes());
}
std::span<const std::byte> Model::scales(int source, int token) const {
  return std::span(noise_).subspan(key(kScales, source, token, 0), scenario_.scale_bytes());
}
float Model::weight(int source, int token, int k) const {
  return unit(hash({key(kWeight, source, token, k)}));
}
std::span<const std::byte> Model::result(int source, int token, int k) const {
  return encoded(key(kResult, source, token, result_key(source, token, k)));
}
float Model::result_weight(int source, int token, int k) const {
  return unit(hash({key(kResultWeight, source, token, result_key(source, token, k))}));
}
float Model::pick_value(int source, int token, int k) const {
  return unit(hash({key(kPickValue, source, token, k)}));
}
std::span<const std::byte> Model::bias(int token, int which) const {
  return encoded(key(kBias, rank_, token, which));
}

std::vector<int> Model::expert_starts(std::int64_t slab_rows) const {
  std::vector<int> starts{0};
  for (const int count : counts_) {
    const int padded = (count + scenario_.alignment - 1) / scenario_.alignment * scenario_.alignment;
    starts.push_back(starts.back() +
                     (scenario_.layout == Layout::slabs ? static_cast<int>(slab_rows) : padded));
  }
  return starts;
}

std::vector<Model::Arrival> Model::arrivals(std::int64_t slab_rows) const {
  std::vector<int> next_row = expert_starts(slab_rows);
  std::vector<Arrival> arrivals;
  for (int source = 0; source < scenario_.ranks(); ++source) {
    for (int token = 0; token < scenario_.tokens(source); ++token) {
      if (picks_on(rank_, source, token) == 0 || scenario_.fate(source) == Fate::absent) continue;
      Arrival arrival{source, token, std::vector<int>(scenario_.picks, -1)};
      for (int k = 0; k < scenario_.picks; ++k) {
        const int local = local_id(scenario_.id(source, token, k));
        if (local < 0) continue;
        arrival.rows[k] =
            scenario_.layout == Layout::compact ? static_cast<int>(arrivals.size()) : next_row[local]++;
      }
      arrivals.push_back(std::move(arrival));
    }
  }
  return arrivals;
}

int Model::picks_on(int rank, int source, int token) const {
  int picks = 0;
  for (int k = 0; k < scenario_.picks; ++k) picks += owner(scenario_.id(source, token, k)) == rank ? 1 : 0;
  return picks;
}

bool Model::every_row_travels() const {
  return scenario_.layout != Layout::compact &&
         (scenario_.round_once || scenario_.weighting == Weighting::at_source);
}

void Model::add(std::vector<float>& total, float weight, std::int64_t offset) const {
  const float* const row = &numbers_[offset];
  if (weight == 1) {
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += row[i];
  } else {
    for (std::size_t i = 0; i < total.size(); ++i) total[i] = std::fma(weight, row[i], total[i]);
  }
}

void Model::add_pick(std::vector<float>& total, int token, int k) const {
  const float weight = scenario_.weighting == Weighting::none ? 1 : result_weight(rank_, token, k);
  add(total, weight, key(kResult, rank_, token, result_key(rank_, token, k)));
}

void Model::add_rounded(std::vector<float>& total, const std::vector<float>& part) const {
  for (std::size_t i = 0; i < total.size(); ++i) total[i] += rounded(part[i], scenario_.sum_type);
}

std::vector<int> Model::picks_ending_at(int token, int k, bool on_node) const {
  const auto place = [&](int pick) {
    const int rank = owner(scenario_.id(rank_, token, pick));
    return on_node && rank >= 0 ? nodes_[rank] : rank;
  };
  std::vector<int> picks;
  for (int pick = 0; pick < scenario_.picks; ++pick) {
    if (place(pick) == place(k)) picks.push_back(pick);
  }
  return place(k) >= 0 && picks.back() == k ? picks : std::vector<int>();
}

// A rank's rounded partial sum comes in at the place of its last pick, and so does a node's.
void Model::add_node(std::vector<float>& total, int token, int k, bool with_ranks_lost_midway) const {
  std::vector<std::vector<float>> of_ranks;
  for (const int last : picks_ending_at(token, k, true)) {
    std::vector<int> picks = picks_ending_at(token, last, false);
    if (picks.empty() || !answered(scenario_.id(rank_, token, last), with_ranks_lost_midway)) continue;
    if (scenario_.layout == Layout::compact) picks = {last};
    of_ranks.emplace_back(total.size());
    for (const int pick : picks) add_pick(of_ranks.back(), token, pick);
  }
  if (of_ranks.size() == 1) add_rounded(total, of_ranks[0]);
  if (of_ranks.size() <= 1) return;
  std::vector<float> of_node(total.size());
  for (const std::vector<float>& of_rank : of_ranks) add_rounded(of_node, of_rank);
  add_rounded(total, of_node);
}

std::vector<std::byte> Model::sum(int token, bool with_ranks_lost_midway) const {
  const Type type = scenario_.sum_type;
  std::vector<float> total(scenario_.sum_columns());
  for (int which = 0; which < scenario_.biases; ++which) add(total, 1, key(kBias, rank_, token, which));
  for (int k = 0; k < scenario_.picks; ++k) {
    if (!every_row_travels()) {
      add_node(total, token, k, with_ranks_lost_midway);
    } else if (answered(scenario_.id(rank_, token, k), with_ranks_lost_midway)) {
      add_pick(total, token, k);
    }
  }

  std::vector<std::byte> bytes(scenario_.sum_bytes());
  for (std::size_t i = 0; i < total.size(); ++i) {
    const std::uint32_t bits = bits_of(total[i], type);
    std::memcpy(&bytes[i * size_of(type)], &bits, type == Type::float32 ? 4 : 2);
  }
  return bytes;
}

std::int64_t Model::dispatch_bytes_to(int peer) const {
  std::int64_t tokens = 0;
  for (int token = 0; token < scenario_.tokens(rank_); ++token)
    tokens += picks_on(peer, rank_, token) > 0 ? 1 : 0;
  return tokens * (scenario_.row_bytes() + scenario_.scale_bytes());
}

std::int64_t Model::tokens_to_node(int source, int rank) const {
  std::int64_t tokens = 0;
  for (int token = 0; token < scenario_.tokens(source); ++token) {
    bool picked = false;
    for (int other = 0; other < scenario_.ranks(); ++other)
      picked |= nodes_[other] == nodes_[rank] && picks_on(other, source, token) > 0;
    tokens += picked ? 1 : 0;
  }
  return tokens;
}

std::int64_t Model::combine_bytes(int from, int to) const {
  std::int64_t rows = 0;
  for (int token = 0; token < scenario_.tokens(to); ++token) {
    const int picks = picks_on(from, to, token);
    rows += every_row_travels() ? picks : std::min(picks, 1);
  }
  return rows * scenario_.sum_bytes();
}

}  // namespace ferry::harness
