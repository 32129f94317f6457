// The parts of a dispatch's output that no message fills: counts, padding, the unused tail.
#pragma once

#include "core/rows.hpp"

namespace ferry::core {

// Labels one pick of a compact row, or one row of another layout. Both arrays are dense.
FERRY_HD void label(const DispatchCall& call, i32 index, i32 local_expert, float weight) {
  if (call.out_weights != nullptr) call.out_weights[index] = weight;
  if (call.out_experts) call.out_experts.set(0, index, local_expert);
}

// Marks rows `first` to `end` as holding nothing.
FERRY_HD void label_unused(Share share, const DispatchCall& call, i32 first, i32 end) {
  const Shape& shape = call.header.shape;
  const i32 columns = shape.layout == Layout::compact ? shape.picks : 1;
  for (const u32 i : share.of<u32>((end - first) * columns))
    label(call, first * columns + static_cast<i32>(i), -1, 0);
}

FERRY_HD Output scales_of_row(const DispatchCall& call, const Frame& frame, i32 row) {
  return {call.out_scales.of_row(row).data, 0, frame.strides->scale_column};
}

FERRY_HD void zero_rows(Share share, const DispatchCall& call, const Frame& frame, i32 first, i32 end) {
  const Shape& shape = call.header.shape;
  fill(share, call.out_rows.address(first), byte{0}, (end - first) * call.out_rows.row_stride);
  for (const i32 row : share.of(shape.scales > 0 ? end - first : 0)) {
    const Output scales = scales_of_row(call, frame, first + row);
    with_word(shape.scale_size, [&]<class Word>(Word) {
      for (const i32 i : below(shape.scales)) scales.at<Word>(0, i) = 0;
    });
  }
}

// Writes the counts that the caller and later calls read.
FERRY_HD void record_route(Share share, const DispatchCall& call, const Frame& frame) {
  const Lane& lane = frame.lane;
  const i32 first_seat = call.first_seat();
  const bool compact = call.header.shape.layout == Layout::compact;
  for (const i32 expert : share.of(call.local_experts)) {
    const i32 total = frame.totals[expert];
    if (call.expert_load != nullptr) add_relaxed(call.expert_load[expert], total);
    if (!call.fresh()) continue;
    add_relaxed<u64>(lane.expert_picks[expert], total);
    call.expert_counts[expert] = total;
    call.expert_ends[expert] = first_row(call, frame, lane.rank, first_seat + expert) +
                               (compact ? call.alignment.round_up(total) : total);
    for (const i32 rank : below(lane.masks() ? lane.ranks : 0)) {
      call.ledger.picks_from(rank, call.header.shape.experts, call.local_experts)[expert] =
          frame.peers[rank].picks[first_seat + expert];
    }
  }
  for (const i32 pair : share.of(call.all_rank_ends ? lane.ranks * lane.ranks : 0)) {
    const i32 source = pair / lane.ranks;
    const i32 receiver = pair - source * lane.ranks;
    call.all_rank_ends.at<i32>(source, receiver) = tokens_below(frame, receiver, source + 1);
  }
  if (!call.fresh()) return;
  for (const i32 rank : share.of(lane.ranks)) {
    const Ledger::Entry& entry = frame.peers[rank].ledger;
    call.ledger.peer(rank) = entry;
    call.rank_ends[rank] = entry.first_here + entry.tokens_from;
  }
  if (share.index != 0) return;
  call.ledger.stamp() =
      static_cast<i32>(Mark::of(number_of(frame.sequence), lane.index).word % INT32_MAX) + 1;
  call.ledger.era() = lane.state->era;
  call.ledger.map() = lane.map.name;
}

// The grid's clerks share out all of the above while the first rows are on their way. No peer writes the
// padding, so it need not wait for any.
template <class Clerks>
FERRY_HD void do_paperwork(const Clerks& clerks, const DispatchCall& call, const Frame& frame) {
  using Lanes = typename Clerks::Lanes;
  const Shape& shape = call.header.shape;
  const i32 me = frame.lane.rank;
  // The rows of a small batch fall to the first warps of the last crews, so those are left out.
  const Share warp = among_warps(clerks);
  const i32 warps = ceil_div(warp.count, 2);
  constexpr u32 kRowsACrew = 2048;
  const i32 wanted = call.zero_padding ? INT32_MAX : static_cast<i32>(1 + call.out_row_count / kRowsACrew);
  const i32 crews = std::min(clerks.blocks(), wanted);
  if (warp.index >= warps || clerks.block() >= crews) return;
  const Share helper{warp.index * crews + clerks.block(), warps * crews};
  const Share in_warp = among_lanes(Lanes{});
  const Share among_all{helper.index * in_warp.count + in_warp.index, helper.count * in_warp.count};

  const bool padded = shape.layout != Layout::compact && shape.alignment > 1;
  for (const i32 expert : helper.of(padded ? call.local_experts : 0)) {
    const i32 start = first_row(call, frame, me, call.first_seat() + expert);
    i32 rows = call.alignment.round_up(frame.totals[expert]);
    if (shape.layout == Layout::slabs) rows = std::min(rows, call.offer.slab_rows);
    label_unused(in_warp, call, start + frame.totals[expert], start + rows);
    if (call.zero_padding) zero_rows(in_warp, call, frame, start + frame.totals[expert], start + rows);
  }
  if (shape.layout != Layout::slabs) {
    // Along an old route an absent rank keeps its compact rows, which `needs` leaves out.
    const i32 used = shape.layout == Layout::compact ? frame.tokens_received() : frame.needs[me];
    label_unused(among_all, call, used, call.out_row_count);
  }
  record_route(among_all, call, frame);
}

// A rank that is masked after its counts were taken keeps its rows. One crew empties all of them, however
// many had come.
template <class Crew>
FERRY_HD void void_rows_of(Crew& crew, const DispatchCall& call, const Frame& frame, i32 lost) {
  const Shape& shape = call.header.shape;
  const Peer& peer = frame.peers[lost];
  const i32 me = frame.lane.rank;
  const i32 first_seat = call.first_seat();
  const bool compact = shape.layout == Layout::compact;
  for (const i32 seat : Indices(first_seat, first_seat + (compact ? 1 : call.local_experts), 1)) {
    const i32 first =
        compact ? peer.ledger.first_here : first_row(call, frame, me, seat) + picks_below(frame, seat, lost);
    const i32 end = first + (compact ? peer.ledger.tokens_from : peer.picks[seat]);
    label_unused(among_threads(crew), call, first, end);
    zero_rows(among_threads(crew), call, frame, first, end);
  }
  for (const i32 place : by_thread(crew, call.fresh() ? peer.ledger.tokens_from : 0)) {
    const i32 token = peer.ledger.first_here + place;
    call.origins.at<i32>(token, kSourceToken) = lost * frame.strides->source_rank;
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

// For a launch whose host has not seen the counts.
FERRY_HD Strides strides_by_counts(const DispatchCall& call, const Frame& frame) {
  const bool by_column = call.out_scales.order == ScaleOrder::column_major;
  const i64 column = ScaleOutput::column_length(frame.needs[frame.lane.rank]);
  return {by_column ? column * call.header.shape.scale_size : call.out_scales.scales.column_stride,
          call.max_tokens > 0 ? call.max_tokens : frame.header(busiest_rank(frame)).tokens};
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
  tally.tokens = frame.tokens_received();
  tally.max_tokens = frame.strides->source_rank;
  store_release(tally.agreed, 1U);
}

// One crew leaves the outputs of a failed call empty, so that nothing downstream takes them for rows.
template <class Crew>
FERRY_HD void spoil(Crew& crew, const DispatchCall& call) {
  label_unused(among_threads(crew), call, 0, call.out_row_count);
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
