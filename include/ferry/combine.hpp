// Arguments of a combine. Sums are taken in FP32, in a fixed order: see docs/interface.md.
#pragma once

#include <array>
#include <optional>

#include "ferry/array.hpp"

namespace ferry {

/// What this rank's experts computed, in the layout of the dispatch.
struct ExpertRows {
  /// [route.rows, H] bfloat16, float16 or float32, contiguous within a row. H need not be the dispatch's.
  ConstView rows;
  /// [route.rows] float32. This rank multiplies each row by its weight before it sums and sends.
  std::optional<ConstView> weights = std::nullopt;
  /// float32 in the shape of `Received::weights`. Each pick's value goes to its token's `Sum::pick_values`:
  /// the way back for the gradients of the router's weights.
  std::optional<ConstView> pick_values = std::nullopt;
};

/// The sum for each of this rank's tokens.
struct Sum {
  View out;  ///< [T, H] of the rows' type. It must not overlap them.
  /// [T, K] float32, applied here. Every row then travels, as with `round_once`. Not for the compact layout.
  std::optional<ConstView> weights = std::nullopt;
  std::array<std::optional<ConstView>, 2> biases = {};  ///< each [T, H] of the rows' type
  std::optional<View> pick_values = std::nullopt;       ///< [T, K] float32, 0 for a pick of -1
  /// Sends every row back in place of one partial sum a rank, so the bits do not depend on the placement.
  bool round_once = false;
  /// Compact layout: each of `pick_values` is the sum over the token's ranks, not the value of the pick's
  /// own.
  bool add_pick_values = false;
};

}  // namespace ferry
