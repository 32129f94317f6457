// What one block knows while it runs a launch, and what a back end must supply to run the protocol.
//
// A launch is a grid of *crews*: CUDA blocks, or CPU threads. A crew supplies
//   thread(), threads()   the caller's place in the crew, and its size
//   block(), blocks()     the crew's place in the grid, and its size
//   sync(), any(bool)     barriers of the crew, which order its memory accesses
//   count(word, n)        adds to a word of its tables, atomically
//   by_clerks(call, job)  some of its threads run `job(clerks)`, where the calls above mean only them. They
//                         have `Lanes` and an `Idler` too, and may play a role of their own after `work`.
//   only_sends()          this thread has no work in the call but the rows that go ahead
//   any_that_remains(bool)   `any`, without such threads
//   tell(news, agreement), hear(news)   a dispatch's clerks tell both `News`, and every thread that remains
//                         then hears both. One that is no clerk waits only for what it hears.
//   await_launch_before() for a launch that may start before the last has ended
//   release_next_launch()   lets that one get ready
//   drain()               waits for this thread's stores of pieces, as `flush` does for an agent
//   tables()              memory of the crew's own, of `table_bytes(call)`
//   plan(call, frame)     fills the plan and its crossings. Block 0 calls `record_count` for each key.
//   staff(duty)           how many agents the grid gives to each role
//   send_ahead<Sender>(call, frame)   plays that role alone
//   work<Sender, Receiver>(call, frame, duty, go)   sets the roles up, and plays them if `go()`
//   holds_own_rows(), by_holders(call, job)   only with `FERRY_CAN_HOLD`. Each sender that holds a row runs
//                         `job(agent, token)`, if `News::rows` is good.
//   Lanes                 the lanes of its agents, for code that needs nothing else of one
//   Idler                 pause(), reset() and now_ns() for a thread that waits; wake(window) rouses that
//                         rank's
//
// An *agent* is a warp, or a CPU thread again. Its lanes supply
//   kLanes, lane(), sync(), vote(bool), alike(key)
//   total(n), total_below(n), most(n)   over the lanes
//   converge()            tells a compiler that they run together again
//   common(n)             lane 0's value, which a compiler then knows to be that of all
//   prefetch_word(address), fetch_word(address)   hints, for a word that is needed later and one needed next
//   start_copy(table, from, n), await_copies()    of whole vectors of 16 bytes
//   credit(flag, value)   a store that is ordered after their reads
//   sign_out(word)        adds 1 in the same way, and returns what it held
//   kSumsAside            its mover has `sum_aside`, and it has one lane
// It also has an `Idler`, `kStepsATurn`, the arrays of `desk()`, and
//   batch()             the pieces that it may send behind one fence
//   kReadBack           the `Reuse` of an output row that its receiver will copy to further rows. With
//                       `none`, a rank copies its own tokens from its input instead.
//   meter(counter, n)   adds to a counter of traffic, by the end of `work`
// Its `mover()` holds one piece of a row at a time:
//   recycle()                 waits until earlier stores have read the note, and any piece that passes
//   fetch(row, n, source), then await()   take in a piece
//   fetch_note(leg, n), then sync()   take in its note
//   prefetch(row, n)          says what will be read next
//   sum(terms, count, n, type, rounding)   takes in the weighted sum of several pieces
//   sum_aside(terms, count, n, type)       returns such a sum in other memory, where it stays until the next
//   largest(elements, type)   the largest magnitude in the piece that was taken in, NaN aside
//   cast(cast)                quantizes that piece. Its scales go to the note, which must be stored with it.
//   note()                    the note that was taken in, or is to be filled in
//   store(legs, count, n, note_bytes)   writes the piece and the note to each leg that has a place for them
//   store(row, n)             writes the piece to one place
//   flush()                   waits until the stores are complete, so that a release covers them
#pragma once

#include "core/call.hpp"

namespace ferry::core {

// A peer's tokens that this rank must serve in each pass. See queues.hpp.
struct Queue {
  i32 tokens;
  i32 first_stream;
};

// The two boxes through which messages go between this rank and another, and their credits come back.
struct Track {
  byte* in;
  byte* out;
  i32 rank;
  Way way;
};

// What this call exchanges with one rank.
struct alignas(Letter) Peer {
  byte* in;  // this lane's boxes
  byte* out;
  Letter* letter;  // in the inbox, or the crew's copy of that
  byte* pool;
  byte* rows;        // direct: the peer's output in a dispatch, its input in a combine
  const i32* picks;  // dispatch, in a group that masks: its picks, by seat
  i64 row_stride;
  i32 slab_rows;
  Ledger::Entry ledger;
  u32 messages_in;  // in each pass. A dispatch goes by `queue`.
  u32 messages_out;
  Queue queue;    // of this rank's experts
  Queue relayed;  // of this rank as its gateway
  i16 gateway;    // as in `Whereabouts`, if the call is relayed
  i16 forwarder;
  Way way_in;
  Way way_out;
  bool absent;  // masked before its header was taken
  bool remote;
  bool ready;          // at the first look, it was done with the places that this call writes
  bool offer_follows;  // dispatch: its host has yet to make outputs that suit the counts
};

// How a dispatch writes its outputs, as far as that depends on counts that its host may not know.
struct alignas(Peer) Strides {
  i64 scale_column;
  i32 source_rank;  // in `kSourceToken`
  i32 listed_rows;  // see columns.hpp
};

// A crew's own memory.
struct Tables {
  Strides* strides;
  Peer* peers;
  byte* letters;     // copies, which save a trip to the inbox for each thing that is looked up
  i32 letter_bytes;  // 0: there is no room for them
  i32* starts;       // dispatch: the rows of the experts before each, on its rank
  i32* lower;        // dispatch: the picks of each expert by the ranks below this one
  i32* needs;        // dispatch: the rows of each rank's output, or of its fullest slab
  i32* totals;       // dispatch: the picks of each local expert

  FERRY_HD Tables(byte* memory, i32 ranks, i32 experts)
      : strides(reinterpret_cast<Strides*>(memory)),
        peers(reinterpret_cast<Peer*>(strides + 1)),
        letters(reinterpret_cast<byte*>(peers + ranks)),
        letter_bytes(bytes_of_copy(ranks, experts)),
        starts(reinterpret_cast<i32*>(copy_of_letter(ranks))),
        lower(starts + experts),
        needs(lower + experts),
        totals(needs + ranks) {}

  [[nodiscard]] FERRY_HD Letter* copy_of_letter(i32 rank) const {
    const i32 offset = rank * letter_bytes;
    return reinterpret_cast<Letter*>(letters + offset);
  }

  static constexpr i32 bytes(i32 ranks, i32 experts, i32 local_experts) {
    return round_up(i32{sizeof(Strides)} + ranks * (i32{sizeof(Peer)} + bytes_of_copy(ranks, experts)) +
                        (2 * experts + ranks + local_experts) * i32{sizeof(i32)},
                    128);
  }

  FERRY_HD static constexpr i32 bytes_of_copy(i32 ranks, i32 experts) {
    constexpr i32 kRoom = 16 << 10;
    const i32 bytes = Letter::bytes(ranks, experts);
    return FERRY_IS_LEAN || ranks * bytes <= kRoom ? bytes : 0;
  }
};

inline i32 table_bytes(const DispatchCall& call) {
  return Tables::bytes(call.lane.ranks, call.header.shape.experts, call.local_experts);
}
inline i32 table_bytes(const CombineCall& call) { return Tables::bytes(call.lane.ranks, 0, 0); }
inline i32 table_bytes(const BareCall& call) { return Tables::bytes(call.lane.ranks, 0, 0); }
inline i32 table_bytes(const RollCall& /*call*/) { return 0; }
inline i32 table_bytes(const CountCall& call) {
  return (call.ranks + call.reader.experts) * i32{sizeof(i32)};
}

// A call in its lane.
struct Site {
  const Lane& lane;
  Errand errand;
  u64 sequence;

  [[nodiscard]] FERRY_HD u64& milestone(Milestone which, i32 rank) const {
    return WindowLayout::milestone(lane.inbox(rank), which);
  }
};

struct Frame : Tables, Site {
  bool leads;  // it is that of crew 0
  // This call and the last are light, and that went well. Every rank published a header in it, and so was
  // done with the one before, whose places this call takes.
  bool follows_light_call;
  bool holds_own_rows = false;  // see held_rows.hpp

  [[nodiscard]] FERRY_HD bool holds_rows_of(i32 rank) const { return holds_own_rows && rank == lane.rank; }
  [[nodiscard]] FERRY_HD bool present(i32 rank) const { return !lane.masks() || !peers[rank].absent; }
  [[nodiscard]] FERRY_HD bool is_remote(i32 rank) const { return lane.spans_nodes() && peers[rank].remote; }

  // As `milestone`, without a load from the device's memory.
  [[nodiscard]] FERRY_HD u64& reached(Milestone which, i32 rank) const {
    return WindowLayout::milestone(peers[rank].in, which);
  }
  [[nodiscard]] FERRY_HD WindowLayout::Notice& notice(i32 rank) const {
    return lane.layout.notice(peers[rank].in, sequence);
  }
  [[nodiscard]] FERRY_HD WindowLayout::Notice& notice_for(i32 rank) const {
    return lane.layout.notice(peers[rank].out, sequence);
  }
  [[nodiscard]] FERRY_HD Letter& letter(i32 rank) const {
    return FERRY_IS_LEAN ? *copy_of_letter(rank) : *peers[rank].letter;
  }
  [[nodiscard]] FERRY_HD const Header& header(i32 rank) const { return letter(rank).header; }
  [[nodiscard]] FERRY_HD Counts counts(i32 rank) const { return letter(rank).counts(lane.ranks); }
  // A masked rank may be writing its own at this moment.
  [[nodiscard]] FERRY_HD Offer offer(i32 rank) const {
    return is_masked(lane, rank) ? Offer{} : letter(rank).offer;
  }
  [[nodiscard]] FERRY_HD Offer late_offer(i32 rank) const {
    return is_masked(lane, rank) ? Offer{} : notice(rank).late_offer;
  }
  [[nodiscard]] FERRY_HD i32 listed_rows() const { return FERRY_CAN_LIST ? strides->listed_rows : 0; }
  [[nodiscard]] FERRY_HD i32 tokens_received() const {
    return static_cast<i32>(peers[lane.ranks - 1].ledger.end_here());
  }
  [[nodiscard]] FERRY_HD Track track(i32 rank, Way way) const {
    return {peers[rank].in, peers[rank].out, rank, way};
  }

  // Hands the `cargo` to its reader, by a flag that follows it.
  template <class Idler>
  FERRY_HD void signal(i32 rank, u64& flag, u64 value, const Cargo& cargo = {}) const {
    set_flag<Idler>(rank, {&flag, value}, cargo, [](u64& word, u64 to) { store_release(word, to); });
  }

  // Sets a flag that vouches for no write: it says that the lanes have read what they needed.
  template <class Idler, class Lanes>
  FERRY_HD void credit(i32 rank, u64& flag, u64 value, Order order) const {
    set_flag<Idler>(rank, {&flag, value}, {.order = order},
                    [](u64& word, u64 to) { Lanes::credit(word, to); });
  }

 private:
  // One store for both kinds of peer, so that the lanes of a warp share its fence.
  template <class Idler, class Store>
  FERRY_HD void set_flag(i32 rank, Release release, const Cargo& cargo, Store store) const {
    const bool remote = is_remote(rank);
    if (remote) release = wrap(*lane.parcels, *lane.tickets, release, cargo);
    store(*release.word, release.value);
    if (!remote) return Idler::wake(lane.peers[rank].window);
    add_relaxed(lane.traffic[rank].messages, u64{1});
    nudge_if_due(*lane.parcels, release.value);
  }
};

// The calling thread's share of the ranks. It is the crew's last threads that write and poll flags, since the
// first have picks to number and rows to send. Loops with another `job` start in other warps, and so run side
// by side.
template <class Crew>
FERRY_HD Indices<i32> by_rank(const Crew& crew, const Lane& lane, i32 job = 0) {
  const i32 place = crew.threads() - 1 - crew.thread() - job * Crew::Lanes::kLanes % crew.threads();
  return Indices(place < 0 ? place + crew.threads() : place, lane.ranks, crew.threads()).once_if_lean();
}

// The share of the ranks that all lanes of the calling warp take together.
template <class Crew>
FERRY_HD Indices<i32> by_warp(const Crew& crew, const Lane& lane) {
  return among_warps(crew).of(lane.ranks);
}

enum class Outcome : u8 { ok, refused, halted };

// What the clerks make of the headers.
struct Agreement {
  Outcome outcome;
  bool relayed;
};

// What a dispatch's clerks have worked out: first who takes which message, and then where its row goes.
enum class News : u8 { queues, rows };

// Which of a call's two roles run together. `all` is both, and those of relay_roles.hpp.
enum class Duty : u8 { send, receive, both, all };

struct Staff {
  i32 senders;
  i32 receivers;
  i32 relays;
};

// An agent's number among all that play its role in the grid.
using Post = Share;

}  // namespace ferry::core
