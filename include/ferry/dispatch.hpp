// Arguments and results of a dispatch. R ranks, T tokens here, K picks a token, E experts, L of them here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "ferry/array.hpp"
#include "ferry/call.hpp"

namespace ferry {

inline constexpr int kMaxPicks = 64;
inline constexpr int kMaxExperts = 8192;

/// Rows are ordered by source rank, then token, then pick: within each expert where they are grouped.
enum class Layout : std::uint8_t {
  compact,   ///< One row for each token that picks an expert here.
  expanded,  ///< One row a pick, grouped by expert. Each group starts at a multiple of the alignment.
  slabs,     ///< One row a pick. Local expert e's rows start at `e * route.slab_rows`.
};

enum class ScaleOrder : std::uint8_t { row_major, column_major };

/// An explicit expert-to-rank table, from `Group::place`.
struct PlacementTable;
using Placement = std::shared_ptr<const PlacementTable>;

/// What travels. Every rank passes the same columns and the same optional arrays, even with no tokens.
struct Tokens {
  ConstView rows;                                   ///< [T, H] of any type, contiguous within a row
  std::optional<ConstView> scales = std::nullopt;   ///< [T, S] of any type and strides
  std::optional<ConstView> weights = std::nullopt;  ///< [T, K] float32
};

/// Where the tokens go, and how they are laid out there.
struct Routing {
  /// [T, K] int32 or int64 expert ids, -1 for none. Or a [T, R] byte mask of ranks, with `experts` left 0.
  ConstView picks;
  int experts = 0;
  /// Null: experts lie on the ranks in order, and the first E mod R ranks hold one more.
  Placement placement = nullptr;
  Layout layout = Layout::compact;
  int alignment = 1;
  /// The most tokens that any rank may pass. With it, outputs have a fixed size and the host does not wait.
  std::int64_t max_tokens = 0;
  /// The rows of the output, or of each slab. Default: the worst case, and R * `max_tokens` for a slab.
  std::int64_t max_rows = 0;
  /// Waits for the counts and sizes the outputs exactly even though `max_tokens` is set.
  bool sync = false;
};

/// Supplies the memory of outputs, aligned to 16 bytes. Only `rows` gain from lying in the pool.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes, bool rows)>;

struct Outputs {
  /// Zeroes the rows and scales between each expert's last row and the next multiple of the alignment.
  bool zero_padding = false;
  ScaleOrder scale_order = ScaleOrder::row_major;
  /// [L] int32 counters. The call adds the picks that each local expert received.
  std::optional<View> expert_load = std::nullopt;
  /// Default: the group's pool, and ordinary memory once that is full.
  Allocator allocator = nullptr;
};

/// What a dispatch learned. It drives `combine` and `redispatch`, on any group of the same ranks.
struct Route {
  int rank = 0;
  int ranks = 0;
  int experts = 0;
  int local_experts = 0;
  int picks = 0;
  Type id_type = Type::int32;
  Placement placement = nullptr;
  Layout layout = Layout::compact;
  int alignment = 1;
  int sms = 0;
  std::int64_t tokens = 0;      ///< sent by this rank
  std::int64_t max_tokens = 0;  ///< no rank sent more
  std::int64_t rows = 0;        ///< of the dispatch's output, unused ones included
  std::int64_t slab_rows = 0;

  Array rank_ends;      ///< [R] int32: inclusive sum of the tokens received from each rank
  Array expert_counts;  ///< [L] int32: the picks of each local expert
  /// [L] int32. Compact: inclusive sum of the aligned counts. Otherwise: where each expert's rows end.
  Array expert_ends;
  /// [tokens received, K + 2] int32. Column 0 is the token's index on its source, and column 1 is Ferry's
  /// own. Then comes each pick's row here, or -1 where another rank holds the expert.
  Array origins;
  Array plan;    ///< opaque: where each of this rank's picks went
  Array ledger;  ///< opaque: counts by rank and expert
};

struct Received {
  Array rows;  ///< [route.rows, H]
  /// Row-major: [route.rows, S]. Column-major: its transpose with the stride rounded up to 4, and for slabs
  /// [L * S, route.slab_rows].
  Array scales;
  /// Compact: [route.rows, K] local expert ids, of the type of the picks. Expanded: [route.rows] int32, the
  /// local expert of each row. Both hold -1 wherever there is none. Slabs: empty.
  Array experts;
  Array weights;  ///< Compact: [route.rows, K], 0 where the id is -1. Otherwise [route.rows].
  Route route;
  /// `route.expert_counts` on the host, if the call waited for the counts.
  std::vector<std::int32_t> host_expert_counts;
};

/// A split dispatch. The arrays exist, and `pending.receive()` fills them.
struct Sent {
  Received received;
  Pending pending;
};

}  // namespace ferry
