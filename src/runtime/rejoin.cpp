// Takes a rank into the next era. It needs no leader and no store, so any rank may be lost meanwhile.
//
// With its device idle, a rank writes its new mask to every window, and then the era's first sequence number
// as its `finished`. That is the last that it has to do with the old era, and the first call of the new one
// waits for it as for any call before.
//
// Ranks that are in count the eras. An *outsider*, which has been masked or is a replacement, may have missed
// any number, and waits for an invitation that names one.
#include <algorithm>
#include <thread>

#include "runtime/roll.hpp"

namespace ferry::runtime {
namespace {

using core::Mark;
using core::Word;

class Rejoiner {
 public:
  Rejoiner(Engine& engine, std::span<const int> invited)
      : engine_(engine), me_(engine.rank()), invited_(engine.ranks()), out_(engine.ranks()) {
    for (const int rank : invited) invited_[rank] = true;
  }

  void wait() {
    os::Deadline deadline = os::Clock::now() + engine_.timeout();
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      const u64 before = era_;
      const std::vector<i32> awaited = step();
      if (awaited.empty()) return;
      // The ranks that have invited it get to give up on a third first.
      if (outsider_ && era_ != before) deadline = os::Clock::now() + 2 * engine_.timeout();
      const bool interrupted = engine_.interrupted();
      if (!interrupted && os::Clock::now() < deadline) continue;
      if (outsider_) give_up(awaited.front());
      if (!interrupted) go_on_without(awaited);
      return;
    }
  }

  // Every rank counts for itself. An outsider skips the eras that went on without it, and tries one again in
  // which no rank came to meet it.
  void hurry() {
    const Roll roll(engine_);
    const bool unmet = engine_.watchdog().halted() && !roll.mark(me_, me_).in(settled_);
    u64 last = unmet ? settled_ - 1 : settled_;
    for (i32 witness = 0; witness < engine_.ranks(); ++witness) {
      const Mark mark = accusation(roll, witness);
      outsider_ |= unmet || mark.since(settled_);
      // One that was only carried over may be of a rejoin that this rank is about to make too.
      if (core::number_of(mark.sequence()) != 0) last = std::max(last, core::era_of(mark.sequence()));
    }
    admit_replacements();
    enter(roll, last + 1);
    publish();
    on_trial_ = outsider_;
  }

  void settle() {
    for (i32 rank = 0; rank < engine_.ranks(); ++rank) {
      core::Standing& standing = engine_.lane(0).standings[rank];
      engine_.backend().poke(standing.masked, out_[rank] ? mark().word : 0);
      engine_.backend().poke(standing.moved_on_ns, 0);
      engine_.backend().poke(standing.on_trial, rank == me_ && on_trial_ ? 1 : 0);
    }
    tell_all(Word::wish, 0);
    engine_.start_era(era_);
  }

 private:
  // Returns the ranks that have yet to come.
  std::vector<i32> step() {
    // In this order: a rank writes its era here only after its window has come.
    const Roll roll(engine_);
    bool news = !outsider_ && is_outsider(roll);
    outsider_ |= news;
    news |= admit_replacements();
    if (news && outsider_) tell_all(Word::wish, 1);

    const u64 era = outsider_ ? invitation(roll) : settled_ + 1;
    if (era == 0) return {me_ == 0 ? 1 : 0};
    if (era != era_) {
      enter(roll, era);
      news = true;
    }
    std::vector<i32> awaited;
    for (i32 rank = 0; rank < engine_.ranks(); ++rank) {
      if (rank == me_ || out_[rank]) continue;
      // No one waits for a rank that another has left out, nor for a dead one that is not to be replaced.
      if (const i32 witness = witness_against(roll, rank); witness >= 0) {
        news = out_[rank] = true;
        if (invited_[rank] && !outsider_) log_following(witness, rank);
      } else if (!outsider_ && !invited_[rank] && is_dead(rank)) {
        news = out_[rank] = true;
      } else if (roll.era_of(rank) < era_ || !engine_.reaches(rank)) {
        awaited.push_back(rank);
      }
    }
    // A replacement in the wrong place must not be let in by the other nodes alone.
    unpublished_ |= news;
    if (neighbor_elsewhere() < 0 && std::exchange(unpublished_, false)) publish();
    return awaited;
  }

  // Or -1.
  [[nodiscard]] i32 neighbor_elsewhere() const {
    for (i32 rank = 0; rank < engine_.ranks(); ++rank) {
      if (outsider_ && !out_[rank] && engine_.is_elsewhere(rank)) return rank;
    }
    return -1;
  }

  [[nodiscard]] Mark mark() const { return Mark::of(era_ * core::kCallsAnEra, 0); }
  [[nodiscard]] bool is_dead(i32 rank) const { return engine_.watchdog().liveness(rank) == Liveness::dead; }

  // With which `witness` has masked this rank, unless it is masked here itself.
  [[nodiscard]] Mark accusation(const Roll& roll, i32 witness) const {
    const bool sound = witness != me_ && (outsider_ || !roll.mark(me_, witness).in(settled_));
    return sound ? roll.mark(witness, me_) : Mark{0};
  }

  [[nodiscard]] bool is_excluded(const Roll& roll, u64 since) const {
    for (i32 witness = 0; witness < engine_.ranks(); ++witness) {
      if (accusation(roll, witness).since(since)) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_outsider(const Roll& roll) const {
    return (engine_.eras().newcomer && engine_.ranks() > 1) || is_excluded(roll, settled_);
  }

  // The era that this rank has been asked into, and not been left out of after all. Or 0.
  [[nodiscard]] u64 invitation(const Roll& roll) const {
    u64 era = 0;
    for (i32 rank = 0; rank < engine_.ranks(); ++rank) era = std::max(era, roll.word(Word::invitation, rank));
    return era > settled_ && !is_excluded(roll, era) ? era : 0;
  }

  // True if any window is new, and has heard nothing of this rank yet.
  bool admit_replacements() {
    bool any = false;
    for (i32 rank = 0; rank < engine_.ranks(); ++rank)
      any |= (invited_[rank] || outsider_) && engine_.admit(rank);
    return any;
  }

  // The mask of a rank that was left out is worth nothing.
  void enter(const Roll& roll, u64 era) {
    if (era >= core::kMaxEra) {
      throw InvalidArgument(
          fmt::format("ferry: rank {}: ranks have rejoined {} times; build a new group", me_, era));
    }
    era_ = era;
    for (i32 rank = 0; rank < engine_.ranks(); ++rank)
      out_[rank] = !outsider_ && rank != me_ && !invited_[rank] && roll.mark(me_, rank).in(settled_);
  }

  // A rank that has left `rank` out of the new era, or -1.
  [[nodiscard]] i32 witness_against(const Roll& roll, i32 rank) const {
    for (i32 witness = 0; witness < engine_.ranks(); ++witness) {
      if (witness != me_ && !out_[witness] && roll.mark(witness, rank).in(era_)) return witness;
    }
    return -1;
  }

  void log_following(i32 witness, i32 rank) const {
    engine_.log(fmt::format("rejoin: rank {} has left rank {} out; masked-survivable, calls go on without it",
                            witness, rank));
  }

  void tell_all(Word word, u64 value) const {
    for (i32 peer = 0; peer < engine_.ranks(); ++peer)
      engine_.tell(peer, engine_.layout().word(engine_.addresses(peer).out, word), value);
  }

  void publish() const {
    const core::WindowLayout& layout = engine_.layout();
    for (i32 peer = 0; peer < engine_.ranks(); ++peer) {
      for (i32 rank = 0; rank < engine_.ranks(); ++rank) {
        if (out_[rank]) engine_.tell(peer, layout.mask(engine_.addresses(peer).out, rank), mark().word);
      }
    }
    for (i32 peer = 0; peer < engine_.ranks(); ++peer) {
      byte* const boxes = engine_.addresses(peer).out;
      // The first lane last, since it tells the era.
      for (i32 lane = engine_.options().lanes - 1; lane >= 0; --lane) {
        byte* const box = boxes + lane * layout.box_bytes();
        engine_.tell(peer, core::WindowLayout::milestone(box, core::Milestone::finished),
                     era_ * core::kCallsAnEra);
      }
      if (!outsider_ && !out_[peer]) engine_.tell(peer, layout.word(boxes, Word::invitation), era_);
    }
  }

  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(engine_.timeout()).count(); }

  void go_on_without(std::span<const i32> ranks) {
    for (const i32 rank : ranks) {
      out_[rank] = true;
      engine_.log(fmt::format(
          "rejoin timed out: rank {} did not come within {:g} s; masked-survivable, calls go on without it",
          rank, seconds()));
    }
    publish();
  }

  [[noreturn]] void give_up(i32 awaited) const {
    tell_all(Word::wish, 0);
    if (const i32 neighbor = neighbor_elsewhere(); neighbor >= 0) {
      throw Timeout(
          fmt::format("ferry: rank {0}: rejoin timed out: rank {1} shares a node with rank {0}, and is on "
                      "another machine or in another network namespace; FATAL until both run in one place",
                      me_, neighbor),
          neighbor);
    }
    throw Timeout(
        fmt::format("ferry: rank {0}: rejoin timed out: rank {1} did not let rank {0} in within {2:g} s; "
                    "FATAL until every rank that is in has called rejoin for it",
                    me_, awaited, seconds()),
        awaited);
  }

  Engine& engine_;
  i32 me_;
  u64 settled_ = engine_.eras().settled;
  std::vector<bool> invited_;
  std::vector<bool> out_;  // the new mask
  bool outsider_ = false;
  bool on_trial_ = false;
  bool unpublished_ = false;
  u64 era_ = 0;
};

}  // namespace

void rejoin(Engine& engine, std::span<const int> ranks, bool wait) {
  check_masks(engine, "rejoin", ranks);
  engine.backend().wait_for_device();
  Rejoiner rejoiner(engine, ranks);
  wait ? rejoiner.wait() : rejoiner.hurry();
  rejoiner.settle();
}

void rejoin_all(Engine& engine) {
  std::vector<int> ranks;
  for (i32 rank = 0; rank < engine.ranks(); ++rank) {
    if (engine.has_replacement(rank) || engine.watchdog().liveness(rank) != Liveness::dead)
      ranks.push_back(rank);
  }
  rejoin(engine, ranks, true);
}

}  // namespace ferry::runtime
