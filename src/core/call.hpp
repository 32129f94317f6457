// One launch, as the runtime hands it to a back end.
#pragma once

#include "core/flight.hpp"
#include "core/mailbox.hpp"
#include "core/map.hpp"
#include "core/message.hpp"
#include "core/parcel.hpp"

namespace ferry::core {

// A lane's private state. The device advances it, so a replayed graph does too.
struct LaneState {
  static constexpr i32 kScratchWords = 48 << 10;
  static constexpr i32 kListedRows = 4096;
  static constexpr u32 kGaveUp = 1U << 31U;  // in `left`: the launch has halted

  u64 sequence;    // of the last call that ended
  u64 called_off;  // the last call that was refused, in a group that masks
  u64 unread;      // the last call whose bytes a rank of another node may not have waited for
  u64 light;       // the last call that was light, and went well
  u64 pleaded;     // the last call in which it has told the peers that it is stalled
  i32 era;         // names the group and its era, if it masks. Otherwise 0.
  // Each is back at zero when a launch ends.
  u32 counted;  // arrivals at the planner's barriers
  u32 planned;  // 1 once the plan is whole
  u32 claimed;  // items that a dispatch's senders have taken after their first
  u32 left;     // the blocks that have left, and `kGaveUp`
  u32 drained;  // those whose writes are complete. The last to leave takes away the number of the others.
  alignas(128) FlightLog log;
  alignas(128) i32 scratch[kScratchWords];  // the planner's
  u64 listed[kListedRows];                  // see columns.hpp
};

struct LinkCounters {
  u64 sent;
  u64 pulled;
  u64 metadata;
  u64 waited_ns;
  u64 messages;
};

// Of one peer, as mapped here.
struct Addresses {
  byte* in = nullptr;  // the boxes of the first lane
  byte* out = nullptr;
  byte* window = nullptr;  // null for a rank of another node
  byte* pool = nullptr;
};

// What a rank of a group that masks knows of another.
struct Standing {
  u64 masked;       // a `Mark`
  u64 pulse;        // as last seen. In a rank's own entry: when it last sent one.
  u64 heard_ns;     // when that changed. In a rank's own entry: when it last masked any.
  u64 moved_on_ns;  // when it was first seen in a later era
  u64 on_trial;     // In a rank's own entry: it was masked, and has entered this era without an invitation.
};

// Stand in for a lost rank's counts, and for a piece of its rows.
inline constexpr i32 kZeroBytes = 2 * std::max<i32>(kMaxExperts * sizeof(i32), Format::kMaxPayload);

struct Lane {
  i32 index = 0;
  i32 count = 0;  // of the lanes
  i32 rank = 0;
  i32 ranks = 0;
  WindowLayout layout;
  byte* window = nullptr;            // this rank's
  const Addresses* peers = nullptr;  // every rank's
  LaneState* state = nullptr;
  u32* halted = nullptr;  // a `Verdict`, shared by the lanes
  LinkCounters* traffic = nullptr;
  u64* expert_picks = nullptr;  // received so far, by local expert
  Mailbox* mailbox = nullptr;
  // In host memory, and shared by the lanes. A rank each; `dead` has one more, which is set if any is.
  u32* dead = nullptr;
  Sighting* sightings = nullptr;

  // Null unless the group masks. A rank each; `losses` lies in host memory.
  Standing* standings = nullptr;
  u64* attendance = nullptr;  // this lane's own: twice the last call, plus 1 if the rank was absent from it
  Loss* losses = nullptr;
  byte* zeros = nullptr;

  // Null unless the group spans nodes.
  ParcelQueue* parcels = nullptr;
  Tickets* tickets = nullptr;
  // With GPU Direct: how far the rings of other nodes' ranks lie from their places in the boxes.
  i64 ring_shift = 0;
  Map map;

  [[nodiscard]] FERRY_HD bool masks() const { return !FERRY_IS_UNMASKED && standings != nullptr; }
  [[nodiscard]] FERRY_HD bool spans_nodes() const { return !FERRY_IS_LEAN && parcels != nullptr; }
  [[nodiscard]] FERRY_HD bool sums_by_node() const { return !FERRY_IS_LEAN && map.ranks != nullptr; }
  [[nodiscard]] FERRY_HD bool relays() const { return !FERRY_IS_LEAN && map.name != 0; }

  [[nodiscard]] FERRY_HD byte* inbox(i32 peer) const { return peers[peer].in + index * layout.box_bytes(); }
  [[nodiscard]] FERRY_HD byte* outbox(i32 peer) const { return peers[peer].out + index * layout.box_bytes(); }
  [[nodiscard]] FERRY_HD bool is_remote(i32 peer) const {
    return spans_nodes() && peers[peer].window == nullptr;
  }

  // Sets a flag of an outbox, behind all that was written there. It wakes no one.
  FERRY_HD void tell(i32 peer, u64& flag, u64 value) const {
    Release release{&flag, value};
    if (is_remote(peer)) release = wrap(*parcels, *tickets, release, {});
    store_release(*release.word, release.value);
    if (is_remote(peer)) nudge(*parcels);
  }
};

FERRY_HD bool is_halted(const Lane& lane) { return load_relaxed<Scope::rank>(*lane.halted) != 0; }

FERRY_HD bool is_masked(const Lane& lane, i32 rank) {
  return lane.masks() && load_relaxed<Scope::rank>(lane.standings[rank].masked) != 0;
}

// Only the device knows which dispatch made a route, and how that went.
FERRY_HD Status status_of(const Ledger& route, const Lane& lane) {
  // Both loads are in flight together.
  const Status by_era = route.era() == lane.state->era ? Status::ok : Status::stale_route;
  return route.stamp() == 0 ? Status::failed_route : by_era;
}

// So many leave a dispatch a crew that only plans, and give each slice of a combine's lone token its own.
inline constexpr i32 kCrewsOfASmallCall = 8;

// The part of a call that one launch runs. A plain call is one launch with `open` and `exchange`.
struct Steps {
  bool open = false;      // plan, publish the header, and send if the header says `ahead`
  bool exchange = false;  // compare the headers, move the rows and end the call
  bool tally = false;     // in that, tell the host the counts, and stop there unless its outputs suit them
};

struct Call {
  Lane lane;
  Steps steps;
  Header header;
  Offer offer;
  Format format;
  Pick* plan = nullptr;
  // Beside the plan, in a group that relays. For a pick that stands for its token on a gateway's node, the
  // earlier tokens that cross to it. Otherwise -1.
  i32* crossings = nullptr;
  Ledger ledger;
  Output origins;
  Output waits;

  [[nodiscard]] FERRY_HD Pick* picks_of(i32 token) const { return plan + i64{token} * header.shape.picks; }
  // The legs that an agent may hold at once. A gateway has an itinerary and the wire beside its chutes.
  [[nodiscard]] FERRY_HD i32 legs() const { return header.shape.picks + (lane.relays() ? 2 : 0); }
};

struct DispatchCall : Call {
  PickReader reader;
  Input rows;
  Input scales;
  Input global_scale;
  Input weights;

  Divisor alignment;
  i32 local_experts = 0;
  i32* rank_ends = nullptr;
  i32* expert_counts = nullptr;
  i32* expert_ends = nullptr;
  i32* expert_load = nullptr;
  Output all_rank_ends;
  i32 max_tokens = 0;  // the route's, if the host knows it

  i32 out_row_count = 0;
  bool zero_padding = false;
  bool may_list_rows = false;  // see columns.hpp
  Output out_rows;
  ScaleOutput out_scales;
  Integers<byte> out_experts;
  float* out_weights = nullptr;

  // A repeated dispatch reads its route and never writes it.
  [[nodiscard]] FERRY_HD bool fresh() const { return header.shape.operation == Operation::dispatch; }
  // Of this rank's experts.
  [[nodiscard]] FERRY_HD i32 first_seat() const { return reader.seating.first_seat(lane.rank); }
  // What a plan counts.
  [[nodiscard]] FERRY_HD i32 keys() const {
    return Counts::size(lane.ranks, header.shape.experts) + (lane.relays() ? lane.ranks : 0);
  }
};

struct CombineCall : Call {
  Input rows;
  i32 row_count = 0;
  i32 most_received = 0;  // tokens
  i64 fair_share = 0;     // of tokens, with a margin. A rank that has received more holds up the others.
  Input row_weights;
  Input values;

  Input pick_weights;
  Input biases[2];
  Output out;
  Output out_values;
  // Where tokens are very few, several gatherers share one, and each takes a slice of its columns.
  Divisor slices;
  i32 slice_bytes = 0;
  bool add_values = false;
  bool pullable = false;  // each row is already the message that its token needs
};

// A call with no rows: a barrier, or one that the host turned down. With `steps.open` a refusal replaces the
// header, and otherwise the offer.
struct BareCall {
  Lane lane;
  Steps steps;
  Operation operation = Operation::barrier;
  bool refused = false;
  Reason reason{};
  Output waits{};
};

// Counts a rank's picks, outside any lane.
struct CountCall {
  PickReader reader;
  i32 tokens = 0;
  i32 ranks = 0;
  Output tokens_of_ranks;
  Output picks_of_experts;
  Output mask;
};

// Masks a rank, lists the masked ones, or flags the tokens of a route that pick one.
struct RollCall {
  Lane lane;
  i32 rank_to_mask = -1;
  Output masked{};
  i32 tokens = 0;
  i32 picks = 0;
  const Pick* plan = nullptr;
  Ledger ledger{};
  Output lost{};
};

}  // namespace ferry::core
