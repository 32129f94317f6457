// The parts of a dispatch's output that no message fills: counts, padding, the unused tail.
#pragma once

#include "core/rows.hpp"

namespace ferry::core {

// Labels one pick of a compact row, or one row of another layout (k = 0).
FERRY_HD void label(const DispatchCall& call, i32 row, i32 k, i32 local_expert, float weight) {
  if (call.out_weights) call.out_weights.at<float>(row, k) = weight;
  if (!call.out_experts) return;
  if (call.out_experts.column_stride == sizeof(i64)) {
    call.out_experts.at<i64>(row, k) = local_expert;
  } else {
    call.out_experts.at<i32>(row, k) = local_expert;
  }
}

// `workers` threads, of which the caller is `worker`, mark rows `first` to `end` as holding nothing.
FERRY_HD void label_unused(const DispatchCall& call, i32 first, i32 end, i32 worker, i32 workers) {
  const Shape& shape = call.header.shape;
  const u32 columns = shape.layout == Layout::compact ? shape.picks : 1;
  const u32 labels = static_cast<u32>(end - first) * columns;
  for (const u32 i : Indices<u32>(worker, labels, workers)) {
    label(call, first + static_cast<i32>(i / columns), static_cast<i32>(i % columns), -1, 0);
  }
}

template <class Crew>
FERRY_HD void zero_rows(Crew& crew, const DispatchCall& call, i32 first, i32 end) {
  const Shape& shape = call.header.shape;
  crew.fill(call.out_rows.address(first), byte{0}, (end - first) * call.out_rows.row_stride);
  with_word(shape.scale_size, [&]<class Word>(Word) {
    for (const i64 i : by_thread(crew, i64{end - first} * shape.scales)) {
      call.out_scales.of_row(first + static_cast<i32>(i / shape.scales)).at<Word>(0, i % shape.scales) = 0;
    }
  });
}

// The grid shares this out. No peer writes these rows, so it need not wait for any.
template <class Crew>
FERRY_HD void fill_padding(Crew& crew, const DispatchCall& call, const Frame& frame) {
  const Shape& shape = call.header.shape;
  const i32 me = frame.lane.rank;
  if (shape.layout != Layout::compact && shape.alignment > 1) {
    const i32 first_seat = call.reader.seating.first_seat(me);
    for (const i32 expert : Indices(crew.block(), call.local_experts, crew.blocks())) {
      const i32 start = first_row(call, frame, me, first_seat + expert);
      i32 padded = round_up(frame.totals[expert], shape.alignment);
      if (shape.layout == Layout::slabs && padded > call.offer.slab_rows) padded = call.offer.slab_rows;
      label_unused(call, start + frame.totals[expert], start + padded, crew.thread(), crew.threads());
      if (call.zero_padding) zero_rows(crew, call, start + frame.totals[expert], start + padded);
    }
  }
  if (shape.layout == Layout::slabs) return;
  const i32 used =
      shape.layout == Layout::compact ? tokens_received(frame) : rows_needed(call, frame, me).rows;
  label_unused(call, used, call.out_row_count, crew.block() * crew.threads() + crew.thread(),
               crew.blocks() * crew.threads());
}

// One crew writes the counts that the caller and later calls read.
template <class Crew>
FERRY_HD void record_route(Crew& crew, const DispatchCall& call, const Frame& frame) {
  const Lane& lane = frame.lane;
  const i32 first_seat = call.reader.seating.first_seat(lane.rank);
  const bool compact = call.header.shape.layout == Layout::compact;
  for (const i32 expert : by_thread(crew, call.local_experts)) {
    const i32 total = frame.totals[expert];
    if (call.expert_load != nullptr) add_relaxed(call.expert_load[expert], total);
    if (!call.fresh()) continue;
    add_relaxed<u64>(lane.expert_picks[expert], total);
    call.expert_counts[expert] = total;
    call.expert_ends[expert] = compact ? first_row(call, frame, lane.rank, first_seat + expert + 1)
                                       : first_row(call, frame, lane.rank, first_seat + expert) + total;
  }
  for (const i32 pair : by_thread(crew, call.all_rank_ends ? lane.ranks * lane.ranks : 0)) {
    const i32 source = pair / lane.ranks;
    const i32 receiver = pair - source * lane.ranks;
    call.all_rank_ends.at<i32>(source, receiver) = tokens_below(frame, receiver, source + 1);
  }
  if (!call.fresh()) return;
  for (const i32 rank : by_thread(crew, lane.ranks)) {
    const Ledger::Entry& entry = frame.peers[rank].ledger;
    call.ledger.peer(rank) = entry;
    call.rank_ends[rank] = entry.first_here + entry.tokens_from;
  }
  if (crew.thread() == 0) {
    call.ledger.stamp() =
        static_cast<i32>(Mark::of(number_of(frame.sequence), lane.index).word % INT32_MAX) + 1;
    call.ledger.era() = lane.state->era;
    call.ledger.map() = lane.map.name;
  }
  for (const i32 rank : below(lane.masks() ? lane.ranks : 0)) {
    i32* const kept = call.ledger.picks_from(rank, call.header.shape.experts, call.local_experts);
    for (const i32 expert : by_thread(crew, call.local_experts))
      kept[expert] = frame.peers[rank].picks[first_seat + expert];
  }
}

// A rank that is masked after its counts were taken keeps its rows. One crew empties all of them, however
// many had come.
template <class Crew>
FERRY_HD void void_rows_of(Crew& crew, const DispatchCall& call, const Frame& frame, i32 lost) {
  const Shape& shape = call.header.shape;
  const Peer& peer = frame.peers[lost];
  const i32 me = frame.lane.rank;
  const i32 first_seat = call.reader.seating.first_seat(me);
  const bool compact = shape.layout == Layout::compact;
  for (const i32 seat : Indices(first_seat, first_seat + (compact ? 1 : call.local_experts), 1)) {
    const i32 first =
        compact ? peer.ledger.first_here : first_row(call, frame, me, seat) + picks_below(frame, seat, lost);
    const i32 end = first + (compact ? peer.ledger.tokens_from : peer.picks[seat]);
    label_unused(call, first, end, crew.thread(), crew.threads());
    zero_rows(crew, call, first, end);
  }
  for (const i32 place : by_thread(crew, call.fresh() ? peer.ledger.tokens_from : 0)) {
    const i32 token = peer.ledger.first_here + place;
    call.origins.at<i32>(token, kSourceToken) = lost * call.max_tokens;
    call.origins.at<i32>(token, kFirstInRank) = 0;
    for (const i32 k : below(shape.picks)) call.origins.at<i32>(token, kFirstRow + k) = -1;
  }
}

template <class Crew>
FERRY_HD void void_lost_rows(Crew& crew, const DispatchCall& call, const Frame& frame) {
  for (const i32 rank : below(frame.lane.ranks)) {
    if (frame.peers[rank].ledger.tokens_from > 0 && crew.any(is_masked(frame.lane, rank)))
      void_rows_of(crew, call, frame, rank);
  }
}

// One crew tells the host how large the outputs must be.
template <class Crew>
FERRY_HD void post_tally(Crew& crew, const DispatchCall& call, const Frame& frame) {
  Tally& tally = frame.lane.mailbox->tally;
  for (const i32 expert : by_thread(crew, call.local_experts)) {
    tally.expert_counts[expert] = frame.totals[expert];
  }
  crew.sync();
  if (crew.thread() != 0) return;
  tally.tokens = tokens_received(frame);
  tally.max_tokens = frame.header(busiest_rank(frame)).tokens;
  store_release(tally.agreed, 1U);
}

// One crew leaves the outputs of a failed call empty, so that nothing downstream takes them for rows.
template <class Crew>
FERRY_HD void spoil(Crew& crew, const DispatchCall& call) {
  label_unused(call, 0, call.out_row_count, crew.thread(), crew.threads());
  const i32 ranks = call.lane.ranks;
  for (const i32 pair : by_thread(crew, call.all_rank_ends ? ranks * ranks : 0)) {
    call.all_rank_ends.at<i32>(pair / ranks, pair % ranks) = 0;
  }
  if (!call.fresh()) return;
  for (const i32 expert : by_thread(crew, call.local_experts)) {
    call.expert_counts[expert] = call.expert_ends[expert] = 0;
  }
  for (const i32 rank : by_thread(crew, ranks)) call.rank_ends[rank] = 0;
  if (crew.thread() == 0) call.ledger.stamp() = 0;
}

}  // namespace ferry::core
