// The permutes, step by step. No crew waits for another, so their grids may be of any size.
//
// Besides what frame.hpp lists, a crew supplies
//   each_agent(call, work)   runs `work(agent, post)` on all of its threads at once
//   piece_bytes(row_bytes)   how much of a row an agent takes at a time
// an agent supplies alike(key), the lanes that pass the same key; and a mover supplies
//   sum_to(out, terms, count, n, type, factor)   a weighted sum that takes no buffer
#pragma once

#include <limits>

#include "core/permute_groups.hpp"
#include "core/queues.hpp"

namespace ferry::core {

class Pieces {
 public:
  FERRY_HD Pieces(i32 row_bytes, i32 piece_bytes) : row_bytes_(row_bytes), piece_bytes_(piece_bytes) {}

  [[nodiscard]] FERRY_HD i32 count() const { return ceil_div(row_bytes_, piece_bytes_); }
  [[nodiscard]] FERRY_HD Format::Span bytes_of(i32 piece) const {
    return Format::cut(piece, piece_bytes_, row_bytes_);
  }

  // The pieces of the rows up to `end`, from an agent's place among `post.count`.
  template <class Visit>
  FERRY_HD void share(i32 first, i32 end, Post post, Visit visit) const {
    const i32 pieces = count();
    const Item stride{post.count % pieces, post.count / pieces};
    for (Item item{post.index % pieces, first + post.index / pieces}; item.token < end;) {
      visit(item.token, bytes_of(item.piece));
      item = {item.piece + stride.piece, item.token + stride.token};
      if (item.piece >= pieces) item = {item.piece - pieces, item.token + 1};
    }
  }

 private:
  i32 row_bytes_, piece_bytes_;
};

template <class Agent>
FERRY_HD void copy_scales(const Agent& agent, const GroupedCall& call, i32 from, i32 to) {
  if (call.scale_count == 0) return;
  copy_words(agent, {call.scales.address(from), 0, call.scales.column_stride}, call.out_scales.of_row(to),
             call.scale_count, call.scale_size);
}

// Each crew takes a stretch of the tokens. It counts the picks before them by itself, which costs less than
// a second kernel or a barrier of the grid would.
template <class Crew, class Agent>
class Scatterer {
 public:
  FERRY_HD Scatterer(Crew& crew, Agent& agent, const ScatterCall& call)
      : crew_(crew),
        agent_(agent),
        call_(call),
        groups_(crew.tables(), call),
        pieces_(call.row_bytes, crew.piece_bytes(call.row_bytes)),
        first_(static_cast<i32>(i64{call.tokens} * crew.block() / crew.blocks())),
        end_(static_cast<i32>(i64{call.tokens} * (crew.block() + 1) / crew.blocks())) {}

  FERRY_HD void run(Post post) {
    fetch_early(post);
    count_earlier_picks();
    groups_.read(crew_);
    if (post.index == 0) place_picks();
    label_rows();
    crew_.sync();
    pieces_.share(first_, end_, post, [&](i32 token, Format::Span bytes) { copy(token, bytes); });
    if (crew_.block() == crew_.blocks() - 1) close_groups();
  }

 private:
  // A small batch is all latency, so everything that it will read sets out at once.
  FERRY_HD void fetch_early(Post post) {
    auto& mover = agent_.mover();
    const i32 token = first_ + post.index / pieces_.count();
    if (post.index == 0) mover.prefetch_word(call_.groups.bounds.data);
    fetched_ = token < end_;
    if (!fetched_) return;
    const Format::Span bytes = pieces_.bytes_of(post.index % pieces_.count());
    mover.prefetch_word(call_.ids.address(token));
    mover.fetch(call_.rows.address(token) + bytes.first, bytes.size);
    for (const i32 i : by_lane(agent_, bytes.first == 0 ? call_.scale_count : 0))
      mover.prefetch_word(call_.scales.address(token, i));
  }

  // The local expert of pick `token * K + k`, or -1 for another rank's.
  [[nodiscard]] FERRY_HD i32 expert_of(u32 index) const {
    const u32 token = index / call_.picks;
    const u64 expert =
        static_cast<u64>(call_.ids.get(token, index - token * call_.picks)) - call_.first_expert;
    return expert < static_cast<u64>(call_.groups.experts) ? static_cast<i32>(expert) : -1;
  }

  FERRY_HD void count_earlier_picks() {
    constexpr i32 kInFlight = 8;
    for (const i32 expert : by_thread(crew_, call_.groups.experts)) groups_.seen(expert) = 0;
    crew_.sync();
    const i32 end = first_ * call_.picks;
    for (const i32 base : Indices(crew_.thread(), end, kInFlight * crew_.threads())) {
      i32 experts[kInFlight];
      FERRY_UNROLL(8)
      for (i32 i = 0; i < kInFlight; ++i)
        experts[i] = expert_of(std::min(base + i * crew_.threads(), end - 1));
      FERRY_UNROLL(8)
      for (i32 i = 0; i < kInFlight; ++i) {
        if (experts[i] >= 0 && base + i * crew_.threads() < end) crew_.count(groups_.seen(experts[i]));
      }
    }
  }

  // One agent numbers the stretch's picks, in their order.
  FERRY_HD void place_picks() {
    const i32 end = end_ * call_.picks;
    for (const i32 base : Indices(first_ * call_.picks, end, Agent::kLanes)) {
      const i32 index = base + agent_.lane();
      const i32 expert = index < end ? expert_of(index) : -1;
      const u32 alike = agent_.alike(expert);
      const i32 before = count_ones(alike & ((1U << agent_.lane()) - 1));
      const i32 place = expert < 0 ? 0 : groups_.seen(expert) + before;
      agent_.sync();
      if (expert >= 0 && before == 0) groups_.seen(expert) += count_ones(alike);
      agent_.sync();
      const bool fits = expert >= 0 && place < groups_.room(expert);
      if (index < end)
        call_.places.set(index / call_.picks, index % call_.picks, fits ? groups_.start(expert) + place : -1);
    }
  }

  // The crew's last threads come first, as its first are numbering.
  FERRY_HD void label_rows() {
    const i32 first = crew_.block() * crew_.threads() + crew_.threads() - 1 - crew_.thread();
    for (const i32 row : Indices(first, call_.label_count, crew_.blocks() * crew_.threads())) {
      const i32 expert = groups_.expert_at(row);
      const bool used = expert < call_.groups.experts &&
                        (!call_.groups.used || row - groups_.start(expert) < groups_.room(expert));
      call_.labels.set(row, 0, used ? expert : -1);
    }
  }

  FERRY_HD void copy(i32 token, Format::Span bytes) {
    auto& mover = agent_.mover();
    auto* const rows = reinterpret_cast<i32*>(mover.note());
    const i32 count = pack(
        agent_, call_.picks, 0, [&](i32 k) { return static_cast<i32>(call_.places.get(token, k)); },
        [](i32 row) { return row >= 0; }, [&](i32, i32 row, i32 place) { rows[place] = row; });
    if (!fetched_ && count > 0) {
      mover.recycle();
      mover.fetch(call_.rows.address(token) + bytes.first, bytes.size);
    }
    fetched_ = false;
    mover.await();
    for (const i32 i : below(count))
      mover.store(call_.out.address(rows[i]) + bytes.first, bytes.size, call_.reuse);
    for (const i32 i : below(bytes.first == 0 ? count : 0)) copy_scales(agent_, call_, token, rows[i]);
    agent_.sync();
  }

  // The last crew has seen every pick.
  FERRY_HD void close_groups() {
    for (const i32 expert : by_thread(crew_, call_.groups.experts)) {
      const i32 seen = groups_.seen(expert);
      const i32 room = groups_.room(expert);
      if (call_.ends) call_.ends.set(expert, 0, groups_.start(expert) + std::min(seen, room));
      const bool cut_short = i64{groups_.start(expert)} + room >= call_.groups.rows;
      if (seen > room && !cut_short) call_.report(Fault::small_group, expert, seen, room);
      if (seen > room && cut_short)
        call_.report(Fault::small_array, expert, i64{groups_.start(expert)} + seen, call_.groups.rows);
    }
  }

  Crew& crew_;
  Agent& agent_;
  const ScatterCall& call_;
  GroupTable groups_;
  Pieces pieces_;
  i32 first_, end_;
  bool fetched_ = false;  // the agent's first piece is on its way
};

template <class Crew>
FERRY_HD void run(Crew& crew, const ScatterCall& call) {
  crew.each_agent(call, [&]<class Agent>(Agent& agent, Post post) {
    Scatterer<Crew, Agent>(crew, agent, call).run(post);
  });
}

// An agent's place in the grid, given that in its crew. Neighbors share a crew, and so a row's labels.
template <class Crew>
FERRY_HD Post in_grid(const Crew& crew, Post post) {
  return {crew.block() * post.count + post.index, crew.blocks() * post.count};
}

template <class Agent>
FERRY_HD void copy_slab_row(Agent& agent, const SlabCall& call, i32 from, i32 to, Format::Span bytes) {
  auto& mover = agent.mover();
  const byte* const source = call.rows.address(from) + bytes.first;
  byte* const target = call.out.address(to) + bytes.first;
  if (call.weights) {
    const Term term{source, call.weights.at<float>(to)};
    return mover.sum_to(target, &term, 1, bytes.size, call.type, 1);
  }
  mover.recycle();
  mover.fetch(source, bytes.size);
  if (bytes.first == 0) copy_scales(agent, call, from, to);
  mover.await();
  mover.store(target, bytes.size, Reuse::soon);
}

template <class Crew>
FERRY_HD void run(Crew& crew, const SlabCall& call) {
  const GroupTable groups(crew.tables(), call);
  const i32 experts = call.groups.experts;
  groups.read(crew);
  for (const i32 expert : by_thread(crew, crew.block() == 0 ? experts : 0)) {
    if (groups.room(expert) > call.slab_rows)
      call.report(Fault::small_slab, expert, groups.room(expert), call.slab_rows);
    if (call.counts) call.counts.set(expert, 0, std::min(groups.room(expert), call.slab_rows));
  }
  const Pieces pieces(call.row_bytes, crew.piece_bytes(call.row_bytes));
  const auto end = static_cast<i32>(std::min<u32>(groups.start(experts), call.groups.rows));
  crew.each_agent(call, [&](auto& agent, Post post) {
    // A group's rows spread over all crews, and so does its padding.
    const Post spread{post.index * crew.blocks() + crew.block(), post.count * crew.blocks()};
    pieces.share(0, end, spread, [&](i32 row, Format::Span bytes) {
      const i32 expert = groups.expert_at(row);
      const i32 place = row - groups.start(expert);
      if (expert == experts || place >= std::min(groups.room(expert), call.slab_rows)) return;
      const i32 in_slab = expert * call.slab_rows + place;
      copy_slab_row(agent, call, call.to_slabs ? row : in_slab, call.to_slabs ? in_slab : row, bytes);
    });
  });
}

// Lists a token's terms in the agent's desk, and returns how many.
template <class Agent>
FERRY_HD i32 list_terms(Agent& agent, const GatherCall& call, i32 token, i32 first_byte) {
  struct Choice {
    i64 row = -1;
    float weight = 0;
  };
  const i32 each = call.addends ? 2 : 1;
  const i32 count = pack(
      agent, call.picks, 0,
      [&](i32 k) {
        const Choice choice{call.places.get(token, k), call.weights.at<float>(token, k)};
        return call.ids && call.ids.get(token, k) < 0 ? Choice{} : choice;
      },
      [](Choice choice) { return choice.row >= 0; },
      [&](i32 k, Choice choice, i32 place) {
        Term* const terms = agent.desk().terms + i64{place} * each;
        terms[0] = {call.rows.address(std::min<i64>(choice.row, call.row_count)) + first_byte, choice.weight};
        if (call.addends)
          terms[1] = {call.addends.address(i64{token} * call.picks + k) + first_byte, choice.weight};
        if (choice.row < call.row_count) return;
        call.report(Fault::no_such_row, 0, choice.row, call.row_count);
        terms[0] = {call.out.address(token) + first_byte, std::numeric_limits<float>::quiet_NaN()};
      });
  agent.sync();
  return count * each;
}

template <class Crew>
FERRY_HD void run(Crew& crew, const GatherCall& call) {
  const Pieces pieces(call.row_bytes, crew.piece_bytes(call.row_bytes));
  crew.each_agent(call, [&](auto& agent, Post post) {
    pieces.share(0, call.tokens, in_grid(crew, post), [&](i32 token, Format::Span bytes) {
      const i32 terms = list_terms(agent, call, token, bytes.first);
      agent.mover().sum_to(call.out.address(token) + bytes.first, agent.desk().terms, terms, bytes.size,
                           call.type, call.factor);
      agent.sync();
    });
  });
}

}  // namespace ferry::core
