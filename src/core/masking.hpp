// What a long wait does in a group that masks: it leaves the lost rank out, and goes on.
//
// Each rank has a mask that only grows within an era, and copies it to every window. It takes over the mask
// of any rank that it has not masked itself, and halts if it finds itself there. So the survivors' masks
// become one, and nothing that a masked rank writes later counts.
//
// A rank writes no header, row or `finished` to one that it has masked. So whatever that one still reads
// stays whole, and it cannot start another call.
#pragma once

#include "core/blame.hpp"

namespace ferry::core {

// Adds `report.culprit` to this rank's mask, unless another wait has.
FERRY_HD void mask(const Site& site, const TimeoutReport& report, Cause cause, i32 witness, u64 now) {
  const Lane& lane = site.lane;
  const i32 lost = report.culprit;
  const Mark mark = Mark::of(site.sequence, lane.index);
  if (!claim(lane.standings[lost].masked, mark.word)) return;
  store_relaxed(lane.standings[lane.rank].heard_ns, now);
  for (const i32 rank : below(lane.ranks))
    lane.tell(rank, lane.layout.mask(lane.peers[rank].out, lost), mark.word);
  if (lost == lane.rank) return;

  Loss& loss = lane.losses[lost];
  loss.report = report;
  loss.cause = cause;
  loss.witness = witness;
  sight(site, lost, loss.sighting);
  store_release(loss.mark, mark.word);
  store_release(lane.mailbox->lost, 1U);
}

// Halts this rank, which the others then need not wait for.
FERRY_HD void drop_out(const Site& site, const TimeoutReport& report) {
  halt(site, report);
  mask(site, {.culprit = site.lane.rank}, Cause::asked, site.lane.rank, 0);
}

// One look at a wait that has not ended.
class Inquiry {
 public:
  FERRY_HD Inquiry(const Site& site, const Stall& stall, const Stretch& stretch)
      : site_(site), lane_(site.lane), stall_(stall), stretch_(stretch), era_(era_of(site.sequence)) {}

  // False: the call is over for this rank.
  [[nodiscard]] FERRY_HD bool goes_on() const {
    if (is_halted(lane_)) return false;
    if (!is_out_of_touch()) pulse();
    if (stretch_.waited() >= kSuspiciousNs) store_relaxed(lane_.mailbox->waiting, 1U);
    if (is_left_out() || is_called_off()) return false;
    if (is_unmet()) return bides_its_time();
    if (stall_.rank != lane_.rank && limit_ > 0) judge(stall_.rank);

    // Ranks that all wait for each other, as they do in different lanes, have no one to mask.
    constexpr u64 kDeadlines = 4;
    const u64 last_loss = load_relaxed(lane_.standings[lane_.rank].heard_ns);
    if (std::min(stretch_.waited(), stretch_.after(last_loss)) < kDeadlines * limit_) return true;
    drop_out(site_, is_out_of_touch() ? exclusion_by(lane_.rank) : report_of(stall_.rank));
    return false;
  }

 private:
  [[nodiscard]] FERRY_HD bool is_out_of_touch() const { return in_touch_ == 0 && stretch_.waited() > 0; }

  // Thousands of warps may be waiting, and one is enough.
  FERRY_HD void pulse() const {
    constexpr u64 kPulseEveryNs = 4'000'000;
    if (!raise_to(lane_.standings[lane_.rank].pulse, stretch_.now / kPulseEveryNs)) return;
    // A pulse that waited for a stopped proxy would keep this thread from seeing that it is stopped.
    const bool crosses = lane_.spans_nodes() && is_half_empty(*lane_.parcels, *lane_.tickets);
    for (const i32 rank : below(lane_.ranks)) {
      if (!is_masked(lane_, rank) && (crosses || !lane_.is_remote(rank)))
        lane_.tell(rank, lane_.layout.word(lane_.peers[rank].out, Word::pulse), stretch_.now);
    }
  }

  [[nodiscard]] FERRY_HD TimeoutReport report_of(i32 culprit) const {
    return {site_.sequence, site_.errand, stall_, culprit, stretch_.now - stretch_.since, limit_};
  }

  [[nodiscard]] FERRY_HD TimeoutReport exclusion_by(i32 witness) const {
    TimeoutReport report = report_of(lane_.rank);
    report.stall.wait.awaited = Awaited::membership;
    report.stall.rank = witness;
    return report;
  }

  [[nodiscard]] FERRY_HD bool has_masked(i32 witness, i32 rank) const {
    const Mark mark{load_acquire(lane_.layout.mask(lane_.peers[witness].in, rank))};
    // This rank may have slept through several eras.
    return rank == lane_.rank ? mark.since(era_) : mark.in(era_);
  }

  // A peer that is still in, and has masked `rank`. Or -1.
  [[nodiscard]] FERRY_HD i32 witness_against(i32 rank) const {
    for (const i32 witness : below(lane_.ranks)) {
      if (witness != lane_.rank && !is_masked(lane_, witness) && has_masked(witness, rank)) return witness;
    }
    return -1;
  }

  // The same, once it has masked the witnesses that are lost themselves.
  [[nodiscard]] FERRY_HD i32 sound_witness_against(i32 rank) const {
    for (;;) {
      const i32 witness = witness_against(rank);
      const i32 against = witness < 0 || witness == rank ? -1 : witness_against(witness);
      if (against < 0) return witness;
      mask(site_, report_of(witness), Cause::followed, against, stretch_.now);
    }
  }

  [[nodiscard]] FERRY_HD bool is_left_out() const {
    const i32 witness = sound_witness_against(lane_.rank);
    if (witness < 0) return false;
    drop_out(site_, exclusion_by(witness));
    return true;
  }

  // Ranks may differ on a call if only some of them saw a lost rank's header. One refusal then ends it.
  [[nodiscard]] FERRY_HD bool is_called_off() const {
    const Awaited awaited = stall_.wait.awaited;
    if (awaited != Awaited::offer && awaited != Awaited::rows && awaited != Awaited::credit) return false;
    u64& called_off = lane_.state->called_off;
    for (const i32 rank : below(lane_.ranks)) {
      if (!is_masked(lane_, rank) &&
          load_relaxed(site_.milestone(Milestone::refused, rank)) == site_.sequence)
        store_relaxed(called_off, site_.sequence);
    }
    return load_relaxed(called_off) == site_.sequence;
  }

  FERRY_HD void judge(i32 awaited) const {
    for (const i32 rank : below(lane_.ranks)) {
      if (rank == lane_.rank || is_masked(lane_, rank) || (rank != awaited && !has_masked(awaited, rank)))
        continue;
      if (const i32 witness = sound_witness_against(rank); witness >= 0)
        mask(site_, report_of(rank), Cause::followed, witness, stretch_.now);
    }
    // In this order: a rank that finishes and then exits has done no harm.
    const bool dead = load_acquire(lane_.dead[awaited]) != 0;
    const u64 finished = load_acquire(site_.milestone(Milestone::finished, awaited));
    const bool moved_on = era_of(finished) > era_ && has_polled_since_it_moved_on(awaited);
    const bool silent = std::min(in_touch_, silence_of(awaited)) >= limit_;
    if (moved_on || silent || (dead && finished < site_.sequence))
      mask(site_, report_of(awaited), moved_on ? Cause::rejoining : Cause::missed, lane_.rank, stretch_.now);
  }

  // It may have done its part just before.
  [[nodiscard]] FERRY_HD bool has_polled_since_it_moved_on(i32 rank) const {
    u64& first_seen = lane_.standings[rank].moved_on_ns;
    if (load_acquire(first_seen) == 0) store_release(first_seen, stretch_.now);
    return stretch_.after(load_acquire(first_seen)) > 0;
  }

  // A rank that has let itself back in must not mask the group that it was to join.
  [[nodiscard]] FERRY_HD bool is_unmet() const {
    if (load_relaxed(lane_.standings[lane_.rank].on_trial) == 0) return false;
    for (const i32 rank : below(lane_.ranks)) {  // NOLINT(readability-use-anyofallof): also device code
      if (rank != lane_.rank && era_of(load_relaxed(site_.milestone(Milestone::finished, rank))) == era_)
        return false;
    }
    return true;
  }

  // It has published nothing in this era and does not mask itself, so it can enter the same one again.
  [[nodiscard]] FERRY_HD bool bides_its_time() const {
    if (stretch_.waited() < limit_) return true;
    // No peer has come. Whichever of their waits ends first, it names the lowest.
    i32 lowest = 0;
    while (lowest < stall_.rank && (lowest == lane_.rank || is_masked(lane_, lowest))) ++lowest;
    halt(site_, report_of(lowest));
    return false;
  }

  // A rank that is only stuck behind another has a pulse, in whichever lane it waits.
  [[nodiscard]] FERRY_HD u64 silence_of(i32 rank) const {
    Standing& standing = lane_.standings[rank];
    const u64 pulse = load_relaxed(lane_.layout.word(lane_.peers[rank].in, Word::pulse));
    if (pulse != load_acquire(standing.pulse)) {
      store_relaxed(standing.heard_ns, stretch_.now);
      store_release(standing.pulse, pulse);
    }
    return stretch_.after(load_relaxed(standing.heard_ns));
  }

  const Site& site_;
  const Lane& lane_;
  const Stall& stall_;
  const Stretch& stretch_;
  u64 era_;
  u64 limit_ = load_relaxed(lane_.mailbox->timeout_ns);
  u64 in_touch_ = time_in_touch(lane_, stretch_);
};

// Whether a rank counts as absent from the call, once the wait for its header is over. The first crew to ask
// decides for all, since they must lay the rows out alike.
FERRY_HD bool is_absent(const Site& site, i32 rank) {
  const Lane& lane = site.lane;
  if (rank == lane.rank) return false;
  return raise_once(lane.attendance[rank], 2 * site.sequence, is_masked(lane, rank) ? u64{1} : u64{0}) != 0;
}

}  // namespace ferry::core
