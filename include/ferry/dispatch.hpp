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

/// How received scales are stored: see `Received::scales`.
enum class ScaleOrder : std::uint8_t { row_major, column_major, tiled };

/// An explicit expert-to-rank table, from `Group::place`.
struct PlacementTable;
using Placement = std::shared_ptr<const PlacementTable>;

/// Casts BF16, FP16 or FP32 rows on their way out. docs/quantizers.md has the arithmetic.
enum class Quantizer : std::uint8_t {
  none,
  fp8,               ///< E4M3, with float32 scales
  fp8_power_of_two,  ///< the same, with each scale rounded up to a power of two
  fp8_ue8m0,         ///< the exponents of those, four to an int32. With groups of 32, this is MXFP8.
  nvfp4,             ///< E2M1, two to a byte, with an E4M3 scale for each 16, four to an int32
};

/// As `Tokens::scale_group`: one scale a token.
inline constexpr int kWholeRow = -1;

/// What travels. Every rank passes the same columns and the same optional arrays, even with no tokens.
struct Tokens {
  ConstView rows;                                   ///< [T, H] of any type, contiguous within a row
  std::optional<ConstView> scales = std::nullopt;   ///< [T, S] of any type and strides
  std::optional<ConstView> weights = std::nullopt;  ///< [T, K] float32
  Quantizer quantizer = Quantizer::none;            ///< makes the scales, so pass none
  /// The elements that share one of its scales. FP8: 128, 32 or `kWholeRow`. NVFP4: 16. 0: the first of
  /// these.
  int scale_group = 0;
  /// NVFP4: [1] float32 that multiplies every scale before it is rounded. Default: 1.
  std::optional<ConstView> global_scale = std::nullopt;

  /// The columns of `Received::rows`, and of `Received::scales` in row-major order.
  [[nodiscard]] FERRY_API std::int64_t received_columns() const;
  [[nodiscard]] FERRY_API std::int64_t received_scale_columns() const;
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
  std::int64_t max_tokens = 0;  ///< the routing's, or else the most that any rank sent
  std::int64_t rows = 0;        ///< of the dispatch's output, unused ones included
  std::int64_t slab_rows = 0;

  /// [table_words()] int32: counts, and where each of this rank's picks went.
  Array table;
  /// [tokens received, K + 2] int32. Column 0 is `source rank * max_tokens + token`, and column 1 is Ferry's
  /// own. Then comes each pick's row here, or -1 where another rank holds the expert. A combine reads those
  /// rows when it runs, so a caller that moves the rows of an expanded layout may rewrite those that are not
  /// -1.
  Array origins;

  /// These three lie at the start of `table`, each at a multiple of 16 bytes.
  /// [R] int32: inclusive sum of the tokens received from each rank.
  [[nodiscard]] FERRY_API View rank_ends() const;
  /// [L] int32: the picks of each local expert.
  [[nodiscard]] FERRY_API View expert_counts() const;
  /// [L] int32. Compact: inclusive sum of the aligned counts. Otherwise: where each expert's rows end.
  [[nodiscard]] FERRY_API View expert_ends() const;
  [[nodiscard]] FERRY_API std::int64_t table_words() const;
};

/// The arrays that a dispatch makes. Only `rows` gain from lying in the pool.
enum class Part : std::uint8_t { table, origins, rows, scales, experts, weights };

/// Supplies the memory of each array, empty ones too, aligned to 16 bytes. `route` has the sizes that it
/// needs. A dispatch asks for `origins` before `table`, unless it must wait to learn their size. One that has
/// `Outputs::expected_rows` may ask twice for all but `table`.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes, Part part, const Route& route)>;

struct Outputs {
  /// Zeroes the rows and scales between each expert's last row and the next multiple of the alignment.
  bool zero_padding = false;
  ScaleOrder scale_order = ScaleOrder::row_major;
  bool experts = true;  ///< False: leaves `Received::experts` empty.
  /// [L] int32 counters. The call adds the picks that each local expert received.
  std::optional<View> expert_load = std::nullopt;
  /// [R, R] int32. Column r is set to the `rank_ends` of rank r.
  std::optional<View> all_rank_ends = std::nullopt;
  /// Default: the group's pool, and ordinary memory once that is full.
  Allocator allocator = nullptr;
  /// A dispatch that waits for its counts first makes its outputs with room for so many rows. If it needs
  /// from 75 to 100% of them, rows move without waiting for the host. If not, or if the allocator throws, it
  /// lets go of them and asks again; their memory is free for what comes later in the stream. The results are
  /// the same. Slabs and groups that mask ignore it.
  std::int64_t expected_rows = 0;
};

/// What `Group::count` fills in.
struct PickCounts {
  std::optional<View> tokens_of_ranks = std::nullopt;   ///< [R] int32
  std::optional<View> picks_of_experts = std::nullopt;  ///< [E] int32
  std::optional<View> mask = std::nullopt;              ///< [T, R] byte: 1 where the token goes to the rank
};

struct Received {
  Array rows;  ///< [route.rows, H]
  /// Row-major: [route.rows, S]. Column-major: its transpose, with the stride rounded up to 4. Tiled, for
  /// 4-byte scales: [tiles * S, 128], where row r of a tile of 128 has its scales at `r % 32 * 4 + r / 32`.
  /// In those two orders each slab is stored by itself, one after another.
  Array scales;
  /// Compact: [route.rows, K] local expert ids, of the type of the picks. Expanded: [route.rows] int32, the
  /// local expert of each row. Both hold -1 wherever there is none. Slabs: empty.
  Array experts;
  Array weights;  ///< Compact: [route.rows, K], 0 where the id is -1. Otherwise [route.rows].
  Route route;
  /// `route.expert_counts()` on the host, if the call waited for the counts.
  std::vector<std::int32_t> host_expert_counts;
};

/// A split dispatch. The arrays exist, and `pending.receive()` fills them.
struct Sent {
  Received received;
  Pending pending;
};

}  // namespace ferry
