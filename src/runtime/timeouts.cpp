#include "runtime/timeouts.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/messages.hpp"

namespace ferry::runtime {
namespace {

using core::Awaited;
using core::Milestone;

struct Phase {
  std::string_view name;
  std::string_view counter;
  std::optional<Milestone> of_all;  // set if the wait is for this milestone of every rank
  std::string_view omission;        // what the awaited rank did
};

const Phase& phase_of(Awaited awaited) {
  static constexpr std::array<Phase, 9> kPhases{{
      {"previous call", "finished", Milestone::finished, "did not finish the call before"},
      {"plan", "blocks", std::nullopt, "did not get all of its SMs"},
      {"headers", "headed", Milestone::headed, "did not make the call"},
      {"offers", "offered", std::nullopt, "did not say where its rows go"},
      {"rows", "filled", std::nullopt, "did not send its rows"},
      {"credits", "freed", std::nullopt, "did not take the rows sent to it"},
      {"pulls", "finished", Milestone::finished, "did not finish reading this rank's rows"},
      {"arrival", "finished", std::nullopt, "has given up on the call"},
      {"membership", "finished", std::nullopt, "has masked it"},
  }};
  return kPhases.at(static_cast<std::size_t>(awaited));
}

double seconds(std::chrono::nanoseconds time) { return std::chrono::duration<double>(time).count(); }

bool is_still(const Condition& condition) {
  return condition.liveness == Liveness::stopped || condition.liveness == Liveness::unreachable;
}

std::string state_of(const Condition& condition) {
  const std::string state = ferry::name_of(condition.liveness);
  return condition.detail.empty() ? state : fmt::format("{} ({})", state, condition.detail);
}

std::string title_of(const MissingRank& missing) {
  return fmt::format("rank {}{}{}", missing.rank, missing.node.empty() ? "" : " on ", missing.node);
}

std::string line_of(const MissingRank& missing) {
  constexpr std::array<std::string_view, 5> kStates{"alive but late", "stopped", "dead",
                                                    "alive or not, unknown", "unreachable"};
  const bool late = missing.liveness == Liveness::alive;
  return fmt::format(
      "{} ({}{}; {}; {} is {}, expected {})", title_of(missing), missing.victim ? "a victim, " : "",
      missing.victim && late ? "alive" : kStates.at(static_cast<std::size_t>(missing.liveness)),
      missing.activity, missing.counter, missing.seen, missing.expected);
}

class Inquest {
 public:
  Inquest(const core::TimeoutReport& report, i32 rank, std::span<const core::Sighting> sightings,
          std::span<const Condition> conditions, bool masks)
      : report_(report),
        phase_(phase_of(report.stall.wait.awaited)),
        rank_(rank),
        sightings_(sightings),
        conditions_(conditions),
        masks_(masks) {}

  [[nodiscard]] TimeoutRecord record(i32 lane) const {
    const core::Errand& errand = report_.errand;
    const bool moves_rows = errand.operation <= core::Operation::combine;
    const core::Awaited awaited = report_.stall.wait.awaited;
    const bool has_counts = awaited >= core::Awaited::offer && awaited <= core::Awaited::credit;
    TimeoutRecord record{.rank = rank_,
                         .operation = std::string(name_of(errand.operation)),
                         .sequence = core::number_of(report_.sequence),
                         .lane = lane,
                         .layout = moves_rows ? std::optional(errand.layout) : std::nullopt,
                         .host_waited = errand.host_waits && !has_counts,
                         .phase = std::string(phase_.name),
                         .file = "src/" + std::string(core::kWaitingFiles.at(report_.stall.wait.file)),
                         .line = report_.stall.wait.line,
                         .waited = std::chrono::nanoseconds(report_.waited_ns),
                         .limit = std::chrono::nanoseconds(report_.limit_ns),
                         .missing = {entry_of(culprit_)}};
    for (i32 rank = 0; rank < std::ssize(sightings_); ++rank) {
      if (!masks_ && rank != culprit_ && (rank == report_.stall.rank || lags(rank)))
        record.missing.push_back(entry_of(rank));
    }
    return record;
  }

  // In words that follow the culprit's name.
  [[nodiscard]] std::string cause(const TimeoutRecord& record) const {
    const i32 awaited = report_.stall.rank;
    if (report_.stall.wait.awaited == Awaited::membership)
      return awaited == rank_ ? "has masked itself" : fmt::format("has been masked by rank {}", awaited);
    const bool came_late = report_.stall.wait.awaited == Awaited::company;
    const std::string state = "is " + state_of(conditions_[culprit_]);
    if (conditions_[culprit_].liveness == Liveness::dead)
      return awaited == culprit_ && !came_late ? fmt::format("{}, and {}", state, phase_.omission) : state;
    if (came_late) return fmt::format("missed a deadline, and rank {} {}", awaited, phase_.omission);
    const bool stopped = is_still(conditions_[culprit_]);
    std::string text = stopped ? state + ", and " : "";
    if (awaited != culprit_) {
      text = fmt::format("{}, {} rank {} ", stopped ? state : "is not responding",
                         waits(awaited) || gave_up(awaited) ? "so" : "and", awaited);
    }
    text += phase_.omission;
    if (record.limit.count() == 0) return text + " before the wait was interrupted";
    if (masks_ && !record.masked && core::era_of(finished(awaited)) != core::era_of(report_.sequence))
      return "has not rejoined with this rank";
    if (masks_ && !record.masked) return text + ", and is waiting too: look for calls in different lanes";
    if (record.waited < record.limit) return text + " before another rank gave up";
    return fmt::format("{} within {:g} s", text, seconds(record.limit));
  }

 private:
  [[nodiscard]] u64 finished(i32 rank) const { return sightings_[rank][Milestone::finished]; }
  [[nodiscard]] bool gave_up(i32 rank) const { return sightings_[rank][Milestone::halted] != 0; }
  [[nodiscard]] bool waits(i32 rank) const { return sightings_[rank][Milestone::stalled] > finished(rank); }
  [[nodiscard]] bool lags(i32 rank) const {
    return phase_.of_all && sightings_[rank][*phase_.of_all] < report_.stall.expected;
  }

  // The kernel's choice, unless that is a rank that waits itself: then one may have been stopped as it
  // waited.
  [[nodiscard]] i32 find_culprit() const {
    if (!waits(report_.culprit) || conditions_[report_.culprit].liveness != Liveness::alive)
      return report_.culprit;
    for (i32 rank = 0; rank < std::ssize(sightings_); ++rank) {
      if (is_still(conditions_[rank]) && finished(rank) < report_.sequence && !gave_up(rank)) return rank;
    }
    return report_.culprit;
  }

  [[nodiscard]] std::string activity_of(i32 rank) const {
    const core::Heading heading{sightings_[rank][Milestone::headed]};
    const std::string call =
        fmt::format("{} {}", name_of(heading.operation()), core::number_of(heading.sequence()));
    if (gave_up(rank))
      return fmt::format("gave up, blaming rank {}",
                         core::Verdict{sightings_[rank][Milestone::halted]}.culprit());
    if (heading.sequence() > finished(rank)) return (waits(rank) ? "waiting in " : "in ") + call;
    if (waits(rank)) return fmt::format("waiting to start call {}", core::number_of(finished(rank)) + 1);
    if (heading.sequence() < finished(rank))
      return masks_ ? "no call since ranks rejoined" : "no call since the reset";
    return finished(rank) == 0 ? "no call yet" : "finished " + call;
  }

  [[nodiscard]] MissingRank entry_of(i32 rank) const {
    MissingRank entry{rank,
                      "finished",
                      in_era(report_.sequence),
                      in_era(finished(rank)),
                      activity_of(rank),
                      conditions_[rank].liveness,
                      rank != culprit_ && (waits(rank) || gave_up(rank)),
                      conditions_[rank].node};
    const core::Stall& stall = report_.stall;
    if (stall.wait.awaited >= Awaited::company || (rank != stall.rank && !lags(rank))) return entry;
    const u64 unit = phase_.of_all == Milestone::headed ? core::Heading::kOperations : 1;
    entry.counter = phase_.counter;
    entry.expected = stall.expected / unit;
    entry.seen = (rank != stall.rank && phase_.of_all ? sightings_[rank][*phase_.of_all] : stall.seen) / unit;
    if (!phase_.of_all && stall.wait.awaited != Awaited::offer) return entry;
    entry.expected = in_era(entry.expected);
    entry.seen = in_era(entry.seen);
    return entry;
  }

  // 0 for a call of another era.
  [[nodiscard]] u64 in_era(u64 sequence) const {
    return core::era_of(sequence) == core::era_of(report_.sequence) ? core::number_of(sequence) : 0;
  }

  const core::TimeoutReport& report_;
  const Phase& phase_;
  i32 rank_;
  std::span<const core::Sighting> sightings_;
  std::span<const Condition> conditions_;
  bool masks_;  // Each loss then has a record of its own.
  i32 culprit_ = find_culprit();
};

// The marker comes from the record, whose `masked` tells which of its two ways the kernel took.
Timeout announcement(TimeoutRecord record, const std::string& call, const std::string& cause,
                     const GroupOptions& options) {
  const bool masks = options.on_loss == OnLoss::mask;
  const std::string outlook = record.masked ? "masked-survivable, calls go on without it"
                                            : fmt::format("FATAL, later calls fail until {}",
                                                          masks ? "this rank rejoins" : "the group is reset");
  std::string line =
      fmt::format("{} timed out: rank {} {}; {}. Waited {:.2f} s of {:g} for {} at {}:{}. Missing:", call,
                  record.missing.front().rank, cause, outlook, seconds(record.waited), seconds(record.limit),
                  record.phase, record.file, record.line);
  // A pipe keeps a line whole up to 4 KiB.
  constexpr std::size_t kMostListed = 24;
  const std::size_t listed = std::min(record.missing.size(), kMostListed);
  for (std::size_t i = 0; i < listed; ++i) line += (i == 0 ? " " : ", ") + line_of(record.missing[i]);
  if (listed < record.missing.size()) line += fmt::format(", and {} more", record.missing.size() - listed);
  try {
    if (options.preface) line = options.preface(record) + line;
  } catch (...) {  // NOLINT(bugprone-empty-catch): the timeout matters more
  }
  return {line, std::move(record)};
}

}  // namespace

Timeout timeout_of(const core::TimeoutReport& report, i32 rank, i32 lane,
                   std::span<const core::Sighting> sightings, std::span<const Condition> conditions,
                   const GroupOptions& options) {
  const Inquest inquest(report, rank, sightings, conditions, options.on_loss == OnLoss::mask);
  const TimeoutRecord record = inquest.record(lane);
  return announcement(record, name_of_call(report.errand.operation, report.sequence, rank, lane),
                      inquest.cause(record), options);
}

Timeout timeout_of(const core::Loss& loss, i32 rank, i32 lane, const Condition& condition,
                   const GroupOptions& options) {
  const core::TimeoutReport& report = loss.report;
  // It says nothing of any other rank.
  const std::vector sightings(report.culprit + 1, loss.sighting);
  const std::vector states(report.culprit + 1, condition);
  const Inquest inquest(report, rank, sightings, states, true);
  TimeoutRecord record = inquest.record(lane);
  record.masked = true;
  std::string cause = "has gone on to rejoin";
  if (loss.cause == core::Cause::missed) cause = inquest.cause(record);
  if (loss.cause == core::Cause::followed) {
    cause =
        loss.witness == report.culprit ? "has dropped out" : fmt::format("was lost to rank {}", loss.witness);
    if (condition.liveness == Liveness::dead || is_still(condition))
      cause = fmt::format("is {}, and {}", state_of(condition), cause);
  }
  return announcement(record, name_of_call(report.errand.operation, report.sequence, rank, lane), cause,
                      options);
}

}  // namespace ferry::runtime
