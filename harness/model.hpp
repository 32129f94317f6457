// The reference: what a scenario's inputs are, and what one rank must get. Plain loops that share nothing
// with the engine.
#pragma once

#include <cstddef>
#include <span>

#include "harness/scenario.hpp"

namespace ferry::harness {

class Model {
 public:
  // A token that this rank receives.
  struct Arrival {
    int source;
    int token;
    std::vector<int> rows;  // by pick: its row here, or -1
  };

  // `nodes` has each rank's, if sums are rounded by node.
  Model(const Scenario& scenario, int rank, std::vector<int> nodes = {});

  [[nodiscard]] int owner(std::int64_t id) const { return id < 0 ? -1 : owners_[id]; }
  [[nodiscard]] int local_id(std::int64_t id) const { return owner(id) == rank_ ? local_ids_[id] : -1; }

  // Whether a pick has an expert, on a rank that is there to answer.
  [[nodiscard]] bool answered(std::int64_t id, bool with_ranks_lost_midway = false) const;

  // Inputs. Rows are slices of one long tape of noise, so they cost nothing to make.
  [[nodiscard]] std::span<const std::byte> row(int source, int token) const;
  [[nodiscard]] std::span<const std::byte> scales(int source, int token) const;
  [[nodiscard]] float weight(int source, int token, int k) const;
  // What the experts return for a pick; in the compact layout, for all of the token's picks on that rank.
  [[nodiscard]] std::span<const std::byte> result(int source, int token, int k) const;
  [[nodiscard]] float result_weight(int source, int token, int k) const;
  [[nodiscard]] float pick_value(int source, int token, int k) const;
  [[nodiscard]] std::span<const std::byte> bias(int token, int which) const;

  // The dispatch's results.
  [[nodiscard]] const std::vector<int>& expert_counts() const { return counts_; }
  // `slab_rows` matters for slabs only.
  [[nodiscard]] std::vector<int> expert_starts(std::int64_t slab_rows) const;
  [[nodiscard]] std::vector<Arrival> arrivals(std::int64_t slab_rows) const;

  // The combine's result for one of this rank's tokens.
  [[nodiscard]] std::vector<std::byte> sum(int token, bool with_ranks_lost_midway = false) const;

  // The fewest bytes of rows that this rank can send to `peer`.
  [[nodiscard]] std::int64_t dispatch_bytes_to(int peer) const;
  [[nodiscard]] std::int64_t combine_bytes(int from, int to) const;
  // The tokens of `source` that pick any rank on the node of `rank`.
  [[nodiscard]] std::int64_t tokens_to_node(int source, int rank) const;

 private:
  [[nodiscard]] std::int64_t key(std::int64_t kind, int source, int token, int k) const;
  [[nodiscard]] int result_key(int source, int token, int k) const;
  [[nodiscard]] std::span<const std::byte> encoded(std::int64_t offset) const;
  [[nodiscard]] int picks_on(int rank, int source, int token) const;
  [[nodiscard]] bool every_row_travels() const;
  void add(std::vector<float>& total, float weight, std::int64_t offset) const;
  void add_pick(std::vector<float>& total, int token, int k) const;
  void add_rounded(std::vector<float>& total, const std::vector<float>& part) const;
  // The token's picks on the rank or node of pick `k`, if that is the last of them.
  [[nodiscard]] std::vector<int> picks_ending_at(int token, int k, bool on_node) const;
  void add_node(std::vector<float>& total, int token, int k, bool with_ranks_lost_midway) const;

  const Scenario& scenario_;
  int rank_;
  std::vector<int> nodes_;
  std::vector<int> owners_;
  std::vector<int> local_ids_;
  std::vector<int> counts_;
  std::vector<std::byte> noise_;
  std::vector<float> numbers_;
  std::vector<std::byte> encoded_numbers_;
};

}  // namespace ferry::harness
