// Moves rows between one rank's tokens and the groups that a grouped GEMM takes. No call involves a peer.
// N tokens, K picks a token, L experts. Ids, places, sizes and labels may each be int32 or int64.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "ferry/group.hpp"

namespace ferry {

namespace runtime {
class Permutes;
}

/// Each expert's rows. The first group starts at row 0, and each other at the next multiple of `alignment`.
struct Groups {
  ConstView bounds;  ///< [L]: the rows of each group, or with `ends` where each ends
  bool ends = false;
  int alignment = 1;
  /// [L]: only this many rows of each group are in use. The others get the label -1.
  std::optional<ConstView> used = std::nullopt;
};

/// Rows of any type, contiguous within a row, and their scales of any type and strides.
template <class Matrix>
struct ScaledRows {
  Matrix rows;
  std::optional<Matrix> scales = std::nullopt;
};

struct ToGroups {
  ScaledRows<ConstView> from;  ///< [N, H] and [N, S]
  ConstView picks;             ///< [N, K], dense. Those outside `first_expert + [0, L)` are skipped.
  int first_expert = 0;
  Groups groups;
  ScaledRows<View> to;
  View places;                                ///< [N, K]: each pick's row, or -1
  std::optional<View> labels = std::nullopt;  ///< as `Permuter::label` fills them
  std::optional<View> ends = std::nullopt;    ///< [L]: where the rows that were written end
  /// [`Permuter::scratch_words`] int32. Without it, a GPU takes about 0.15 ns longer for each pick.
  std::optional<View> scratch = std::nullopt;
};

struct ToTokens {
  ConstView rows;                                   ///< bfloat16, float16 or float32, contiguous within a row
  ConstView places;                                 ///< [N, K]: each pick's row. Those below 0 are skipped.
  ConstView weights;                                ///< [N, K] float32
  View out;                                         ///< [N, H] of the rows' type
  std::optional<ConstView> picks = std::nullopt;    ///< [N, K]. Those below 0 are skipped too.
  std::optional<ConstView> addends = std::nullopt;  ///< [N * K, H]: a further row a pick, of the same weight
  float factor = 1;                                 ///< multiplies each sum before it is rounded
};

struct ToSlabs {
  ScaledRows<ConstView> from;
  Groups groups;  ///< by their ends, with no `used`
  std::int64_t slab_rows = 0;
  ScaledRows<View> to;  ///< [L * slab_rows, H], and the scales of each slab by column: [L * S, slab_rows]
  View counts;          ///< [L]
};

struct FromSlabs {
  ConstView rows;  ///< [L * slab_rows, H]
  Groups groups;   ///< by their ends, with no `used`
  std::int64_t slab_rows = 0;
  View out;
  std::optional<ConstView> weights = std::nullopt;  ///< float32, one for each row of `out`
};

/// The host waits for no call, and a graph can capture each. Threads may share one.
///
/// Nothing is written past a group or an output that is too small. Such a call is logged, and throws
/// `InvalidArgument`: on a CPU at once, and on a GPU from a later call or from `check`.
class FERRY_API Permuter {
 public:
  /// Of the options it reads `device`, `cuda_device`, `check_pointers`, `force_vector_copies` and `log`.
  explicit Permuter(GroupOptions options = {});

  /// Copies each token to the group of each of its picks. A group keeps the order of tokens, and of picks.
  void scatter(const ToGroups& move, Stream stream = nullptr) const;
  /// Sums each token's weighted rows in FP32, in the order of its picks. A row that is not there gives NaN.
  void gather(const ToTokens& move, Stream stream = nullptr) const;
  /// These two copy only the rows that are in a group.
  void to_slabs(const ToSlabs& move, Stream stream = nullptr) const;
  void from_slabs(const FromSlabs& move, Stream stream = nullptr) const;
  /// Labels each row with its expert, up to the next group's start. Rows past the last group get -1.
  void label(const Groups& groups, const View& labels, Stream stream = nullptr) const;

  /// For a scatter of `picks` in all. 0: it has no use for any.
  [[nodiscard]] static std::int64_t scratch_words(std::int64_t picks, int experts);

  /// Throws what has been found wrong so far. It does not wait for the device.
  void check() const;

 private:
  std::shared_ptr<runtime::Permutes> permutes_;
};

}  // namespace ferry
