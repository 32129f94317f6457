// Takes a rank into the next era. It needs no leader and no store, so any rank may be lost meanwhile.
//
// With its device idle, a rank writes its new mask to every window, and then the era's first sequence number
// as its `finished`. That is the last that it has to do with the old era, and the first call of the new one
// waits for it as for any call before.
#include <algorithm>
#include <thread>

#include "runtime/roll.hpp"

namespace ferry::runtime {
namespace {

class Rejoiner {
 public:
  Rejoiner(Engine& engine, std::span<const int> invited)
      : engine_(engine),
        eras_(engine.eras()),
        me_(engine.rank()),
        invited_(engine.ranks()),
        out_(engine.ranks()) {
    for (const int rank : invited) invited_[rank] = true;
    const Roll roll(engine);
    outsider_ = eras_.newcomer || last_exclusion(roll).since(eras_.settled);
    // The mask of a rank that was left out is worth nothing.
    for (i32 rank = 0; rank < engine.ranks() && !outsider_ && !invited_[me_]; ++rank)
      out_[rank] = !invited_[rank] && roll.mark(me_, rank).in(eras_.settled);
  }

  // Returns the ranks that have yet to come.
  std::vector<i32> step() {
    // In this order: a rank writes its era here only after its window has come.
    const Roll roll(engine_);
    bool news = admit_replacements();
    news |= choose_era(roll);
    if (era_ == 0) return {me_ == 0 ? 1 : 0};

    std::vector<i32> awaited;
    for (i32 rank = 0; rank < engine_.ranks(); ++rank) {
      if (rank == me_ || out_[rank]) continue;
      if (is_excused(roll, rank)) {
        news = out_[rank] = true;
      } else if (roll.era_of(rank) < era_ || !engine_.reaches(rank)) {
        awaited.push_back(rank);
      }
    }
    if (news) publish();
    return awaited;
  }

  void wait() {
    const os::Deadline deadline = os::Clock::now() + engine_.timeout();
    for (std::vector<i32> awaited = step(); !awaited.empty(); awaited = step()) {
      const bool interrupted = engine_.interrupted();
      if (outsider_ && (interrupted || os::Clock::now() > deadline)) throw_unwelcome(awaited.front());
      if (interrupted) return;
      if (os::Clock::now() > deadline) return go_on_without(awaited);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  void settle() {
    const core::Lane lane = engine_.lane(0);
    for (i32 rank = 0; rank < engine_.ranks(); ++rank)
      engine_.backend().poke(lane.standings[rank].masked, out_[rank] ? mark().word : 0);
    engine_.start_era(era_);
  }

 private:
  [[nodiscard]] core::Mark mark() const { return core::Mark::of(era_ * core::kCallsAnEra + 1, 0); }

  [[nodiscard]] core::Mark last_exclusion(const Roll& roll) const {
    core::Mark last{0};
    for (i32 witness = 0; witness < engine_.ranks(); ++witness) {
      const core::Mark mark = roll.mark(witness, me_);
      const bool late_word =
          witness != me_ && mark.in(eras_.settled) && roll.mark(me_, witness).in(eras_.settled);
      if (!late_word) last.word = std::max(last.word, mark.word);
    }
    return last;
  }

  // A new window has heard nothing of this rank yet.
  bool admit_replacements() {
    bool any = false;
    for (i32 rank = 0; rank < engine_.ranks(); ++rank)
      any |= (invited_[rank] || outsider_) && engine_.admit(rank);
    return any;
  }

  // The next era that has not left this rank out. One that has been away cannot count them, and goes by the
  // others. So a replacement has none until it hears of one.
  bool choose_era(const Roll& roll) {
    u64 era = std::max(era_, eras_.newcomer && engine_.ranks() > 1 ? 0 : eras_.settled + 1);
    if (const core::Mark exclusion = last_exclusion(roll); exclusion.since(era)) {
      era = core::era_of(exclusion.sequence()) + 1;
      outsider_ = true;
    }
    for (i32 rank = 0; rank < engine_.ranks() && outsider_; ++rank) era = std::max(era, roll.era_of(rank));
    if (era >= core::kMaxEra) {
      throw InvalidArgument(
          fmt::format("ferry: rank {}: ranks have rejoined {} times; build a new group", me_, era));
    }
    if (era == era_) return false;
    if (std::exchange(era_, era) != 0) out_.assign(out_.size(), false);
    return true;
  }

  // No one waits for a rank that another has left out, nor for a dead one that is not to be replaced.
  [[nodiscard]] bool is_excused(const Roll& roll, i32 rank) const {
    for (i32 witness = 0; witness < engine_.ranks(); ++witness) {
      if (witness != me_ && !out_[witness] && roll.mark(witness, rank).in(era_)) return true;
    }
    return !eras_.newcomer && !invited_[rank] && engine_.watchdog().liveness(rank) == Liveness::dead;
  }

  void publish() const {
    backend::Backend& backend = engine_.backend();
    const core::WindowLayout& layout = engine_.layout();
    for (i32 peer = 0; peer < engine_.ranks(); ++peer) {
      for (i32 rank = 0; rank < engine_.ranks(); ++rank) {
        if (out_[rank]) backend.poke(layout.mask(engine_.window_of(peer), me_, rank), mark().word);
      }
    }
    for (i32 peer = 0; peer < engine_.ranks(); ++peer) {
      // The first lane last, since it tells the era.
      for (i32 lane = engine_.options().lanes - 1; lane >= 0; --lane) {
        byte* const part = engine_.window_of(peer) + lane * layout.bytes();
        backend.poke(layout.milestone(part, core::Milestone::finished, me_), era_ * core::kCallsAnEra);
      }
    }
  }

  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(engine_.timeout()).count(); }

  void go_on_without(std::span<const i32> ranks) {
    for (const i32 rank : ranks) {
      out_[rank] = true;
      engine_.log(
          fmt::format("rejoin timed out: rank {} did not come within {:g} s; masked-survivable, calls go on "
                      "without it",
                      rank, seconds()));
    }
    publish();
  }

  [[noreturn]] void throw_unwelcome(i32 awaited) const {
    throw Timeout(
        fmt::format("ferry: rank {0}: rejoin timed out: rank {1} did not let rank {0} in within {2:g} s; "
                    "FATAL until every rank that is in has called rejoin for it",
                    me_, awaited, seconds()),
        awaited);
  }

  Engine& engine_;
  const Engine::Eras& eras_;
  i32 me_;
  std::vector<bool> invited_;
  std::vector<bool> out_;  // the new mask
  bool outsider_ = false;
  u64 era_ = 0;
};

}  // namespace

void rejoin_all(Engine& engine) {
  std::vector<int> ranks;
  for (i32 rank = 0; rank < engine.ranks(); ++rank) {
    if (engine.has_replacement(rank) || engine.watchdog().liveness(rank) != Liveness::dead)
      ranks.push_back(rank);
  }
  rejoin(engine, ranks, true);
}

void rejoin(Engine& engine, std::span<const int> ranks, bool wait) {
  check_masks(engine, "rejoin", ranks);
  engine.backend().wait_for_device();
  Rejoiner rejoiner(engine, ranks);
  if (wait) {
    rejoiner.wait();
  } else {
    rejoiner.step();
  }
  rejoiner.settle();
}

}  // namespace ferry::runtime
