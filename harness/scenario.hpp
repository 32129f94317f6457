// A dispatch and its combine, on all ranks at once. Every rank can work out every other's data from this.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "ferry/ferry.hpp"

namespace ferry::harness {

enum class Weighting : std::uint8_t { none, at_expert, at_source };

// Of a rank, in a group that masks. One that is lost `midway` leaves empty rows, and may or may not be in a
// sum. One that is lost `after` its dispatch leaves them in a redispatch.
enum class Fate : std::uint8_t { present, absent, midway, after };

struct Scenario {
  int experts = 8;
  int picks = 2;
  // By rank: its tokens' expert ids, `picks` for each.
  std::vector<std::vector<std::int64_t>> ids;
  // An explicit placement, if not empty.
  std::vector<int> owners;
  // By rank, if not empty: changes that rank's data alone.
  std::vector<std::int64_t> seeds;
  std::int64_t seed = 1;
  std::map<int, Fate> fates = {};

  Type id_type = Type::int64;  // `byte`: a mask, so pick k must be k or -1
  Type row_type = Type::bfloat16;
  int hidden = 64;
  Type scale_type = Type::float32;
  int scales = 0;
  bool weights = true;
  int row_gap = 0;  // elements between the rows of inputs, and of the sum

  Layout layout = Layout::compact;
  int alignment = 1;
  std::int64_t max_tokens = 0;
  std::int64_t max_rows = 0;
  bool sync = false;
  bool zero_padding = false;
  ScaleOrder scale_order = ScaleOrder::row_major;  // of the input too

  Type sum_type = Type::bfloat16;
  int sum_hidden = 0;  // 0: `hidden`
  Weighting weighting = Weighting::none;
  int biases = 0;
  bool pick_values = false;
  bool round_once = false;
  bool once_a_node = true;  // as the group has it
  bool any_bits = false;    // the experts' rows hold every bit pattern: NaN, infinities, subnormals

  [[nodiscard]] int ranks() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] int tokens(int rank) const { return static_cast<int>(ids[rank].size()) / picks; }
  [[nodiscard]] std::int64_t id(int rank, int token, int k) const {
    return ids[rank][std::int64_t{token} * picks + k];
  }
  [[nodiscard]] Fate fate(int rank) const { return fates.contains(rank) ? fates.at(rank) : Fate::present; }
  [[nodiscard]] int sum_columns() const { return sum_hidden > 0 ? sum_hidden : hidden; }
  [[nodiscard]] int row_bytes() const { return hidden * size_of(row_type); }
  [[nodiscard]] int scale_bytes() const { return scales * size_of(scale_type); }
  [[nodiscard]] int sum_bytes() const { return sum_columns() * size_of(sum_type); }
};

}  // namespace ferry::harness
