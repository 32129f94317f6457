// The order in which agents take their work.
//
// Each call has two sides. The *token side* starts this rank's own tokens in order, and may wait for all the
// slots of one token. The *expert side* serves a queue for each peer, and never waits on one while another
// could move. So the lowest unfinished token of every rank can always go on, and rings cannot deadlock.
// A gateway serves queues too, and its chutes each hold the tokens of one source.
#pragma once

#include <cmath>

#include "core/ring.hpp"

namespace ferry::core {

struct Item {
  i32 piece;
  i32 token;  // on the expert side: its place among those from the same peer
};

FERRY_HD Item item_at(u32 position, u32 tokens) {
  if (FERRY_IS_LEAN || position < tokens) return {0, static_cast<i32>(position)};
  return {static_cast<i32>(position / tokens), static_cast<i32>(position % tokens)};
}

// An agent's place in the passes over this rank's own tokens.
class Walk {
 public:
  FERRY_HD Walk(Post post, i32 tokens, i32 pieces)
      : next_(post.index), agents_(post.count), tokens_(tokens), end_(static_cast<u32>(tokens) * pieces) {}

  [[nodiscard]] FERRY_HD bool done() const { return next_ >= end_; }
  [[nodiscard]] FERRY_HD Item item() const { return item_at(next_, tokens_); }

 protected:
  u32 next_, agents_, tokens_, end_;
};

// The agents take the items in turn.
class TokenWalk : public Walk {
 public:
  using Walk::Walk;

  [[nodiscard]] FERRY_HD bool last() const { return end_ - next_ <= agents_; }
  [[nodiscard]] FERRY_HD Item upcoming() const { return item_at(next_ + agents_, tokens_); }
  FERRY_HD void advance() { next_ += agents_; }
};

// After its first item, an agent takes whichever is next. So a slow one holds up no other.
class ClaimingWalk : public Walk {
 public:
  using Walk::Walk;

  // Once before each `advance`. Only that waits for the answer.
  template <class Agent>
  FERRY_HD void claim(const Agent& agent, u32& claimed) {
    const bool contested = agents_ > 1 && end_ > agents_;
    ticket_ = contested && agent.lane() == 0 ? take_ticket(claimed) : next_;
  }

  template <class Agent>
  FERRY_HD void advance(const Agent& agent) {
    next_ = agents_ + static_cast<u32>(agent.common(static_cast<i32>(ticket_)));
  }

 private:
  u32 ticket_ = 0;
};

// Queues are dealt out as *streams*: every n-th token of one peer. With enough agents, each has one stream.
FERRY_HD constexpr i32 streams_an_agent(i32 ranks, i32 agents) {
  return FERRY_IS_LEAN || agents >= 2 * ranks ? 1 : ceil_div(2 * ranks, agents);
}

// Gives each peer one stream if its queue holds anything, and the rest in proportion to the queues' lengths.
// A small batch takes the first streams, an item each. It needs a barrier before and after.
template <Queue Peer::* kQueue = &Peer::queue, class Crew>
FERRY_HD void deal_streams(Crew& crew, const Frame& frame, i32 agents, i32 pieces) {
  const i32 ranks = frame.lane.ranks;
  for (const i32 rank : by_thread(crew, ranks).once_if_lean()) {
    // The queues that hold anything, and their items past the first.
    i32 busy = 0;
    i32 busy_before = 0;
    float more = 0;
    float more_before = 0;
    for (const i32 other : below(ranks)) {
      if (other == rank) {
        busy_before = busy;
        more_before = more;
      }
      const u32 items = static_cast<u32>((frame.peers[other].*kQueue).tokens) * pieces;
      if (items == 0) continue;
      ++busy;
      more += static_cast<float>(items - 1);
    }
    const auto spare = static_cast<float>(agents * streams_an_agent(ranks, agents) - busy);
    const float share = more <= spare ? more_before : std::min(more_before * (spare / more), spare);
    // To the nearest, so that queues of about one length get as many: the one with the fewest sets the pace.
    (frame.peers[rank].*kQueue).first_stream = busy_before + static_cast<i32>(std::rint(share));
  }
}

// The same for the queues of this rank's experts. With an agent for each item, the ledger has the sums.
template <class Crew>
FERRY_HD void deal_own_streams(Crew& crew, const Frame& frame, i32 agents, i32 pieces) {
  if (i64{frame.tokens_received()} * pieces > agents) return deal_streams(crew, frame, agents, pieces);
  for (const i32 rank : by_thread(crew, frame.lane.ranks).once_if_lean())
    frame.peers[rank].queue.first_stream = frame.peers[rank].ledger.first_here * pieces;
}

template <class Agent, Queue Peer::* kQueue = &Peer::queue>
class QueueWalk {
 public:
  FERRY_HD QueueWalk(Agent& agent, const Frame& frame, Post post, i32 pieces)
      : agent_(agent), frame_(frame), waiting_(agent.desk().cursors) {
    const i32 ranks = frame.lane.ranks;
    const i32 streams = post.count * streams_an_agent(ranks, post.count);
    const auto first_of = [&](i32 rank) { return rank < ranks ? queue(rank).first_stream : streams; };
    // A rank's only thread takes each queue as one stream, as its mover prefetches what comes next in memory.
    const bool whole = Agent::kLanes == 1 && post.count == 1;
    i32 rank = 0;
    for (const i32 stream : Indices(post.index, streams, post.count).once_if_lean()) {
      for (i32 passed = Agent::kLanes; passed == Agent::kLanes; rank += passed)
        passed = count_ones(agent.vote(first_of(rank + 1 + agent.lane()) <= stream));
      const Cursor cursor{rank, static_cast<u32>(stream - first_of(rank)),
                          whole ? 1 : static_cast<u32>(first_of(rank + 1) - first_of(rank)),
                          static_cast<u32>(queue(rank).tokens) * pieces};
      if (cursor.next >= cursor.end || (whole && cursor.next > 0)) continue;
      if (!FERRY_IS_LEAN && agent.lane() == 0) waiting_[open_] = cursor;
      current_ = cursor;
      ++open_;
    }
    agent.sync();
  }

  [[nodiscard]] FERRY_HD bool done() const { return open_ == 0; }
  // With one stream left, the agent may start on an item before its slot is ready.
  [[nodiscard]] FERRY_HD bool alone() const { return FERRY_IS_LEAN || open_ == 1; }
  [[nodiscard]] FERRY_HD i32 rank() const { return current_.rank; }
  [[nodiscard]] FERRY_HD Item item() const { return item_at(current_.next, queue(current_.rank).tokens); }
  // Of the item among all passes over its queue, and of their end.
  [[nodiscard]] FERRY_HD u32 position() const { return current_.next; }
  [[nodiscard]] FERRY_HD u32 end() const { return current_.end; }

  // Offers each stream's next item to `serve`, until it takes one.
  template <class Serve>
  FERRY_HD bool step(Serve serve) {
    for (i32 tried = 1; !serve(); ++tried) {
      if (alone()) return false;
      rotate();
      if (tried == open_) return false;
    }
    current_.next += current_.stride;
    if (current_.next >= current_.end) {
      if (!alone()) current_ = waiting_[open_ - 2];
      --open_;
    } else if (frame_.lane.spans_nodes() && !alone()) {
      // Streams that keep in step keep every link busy. Those of one peer fill neighboring slots, which cross
      // as one write.
      rotate();
    }
    return true;
  }

 private:
  [[nodiscard]] FERRY_HD const Queue& queue(i32 rank) const { return frame_.peers[rank].*kQueue; }

  // The other `open_ - 1` streams wait in the desk, and take turns at being the current one.
  FERRY_HD void rotate() {
    turn_ = turn_ + 1 < open_ - 1 ? turn_ + 1 : 0;
    const Cursor next = waiting_[turn_];
    agent_.sync();
    if (agent_.lane() == 0) waiting_[turn_] = current_;
    agent_.sync();
    current_ = next;
  }

  Agent& agent_;
  const Frame& frame_;
  Cursor* waiting_;
  Cursor current_{};
  i32 open_ = 0;
  i32 turn_ = 0;
};

}  // namespace ferry::core
