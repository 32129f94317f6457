#include "runtime/roll.hpp"

#include "runtime/arguments.hpp"
#include "runtime/messages.hpp"
#include "runtime/routes.hpp"

namespace ferry::runtime {
namespace {

// It takes no turn, so its errors are this rank's alone.
template <class Fill>
void launch(Engine& engine, std::string_view action, Stream stream, Fill fill) {
  check_masks(engine, action);
  core::RollCall call{.lane = engine.lane(0)};
  try {
    fill(call);
  } catch (const Objection& objection) {
    throw_invalid(engine.rank(), action, objection.what());
  }
  engine.backend().launch_local(&call, stream);
}

}  // namespace

// The eras first: a rank writes its mask before it enters one.
Roll::Roll(const Engine& engine)
    : ranks_(engine.ranks()),
      finished_(ranks_),
      words_(ranks_ * static_cast<int>(core::Word::count)),
      marks_(ranks_ * ranks_) {
  constexpr auto kWords = static_cast<std::size_t>(core::Word::count);
  for (std::size_t rank = 0; rank < ranks_; ++rank) {
    byte* const box = engine.addresses(static_cast<i32>(rank)).in;
    backend::Backend& backend = engine.backend();
    backend.peek(std::span(finished_).subspan(rank, 1),
                 &core::WindowLayout::milestone(box, core::Milestone::finished));
    backend.peek(std::span(words_).subspan(rank * kWords, kWords), &engine.layout().word(box, core::Word{}));
    backend.peek(std::span(marks_).subspan(rank * ranks_, ranks_), &engine.layout().mask(box, 0));
  }
}

void check_masks(const Engine& engine, std::string_view action, std::span<const int> ranks) {
  if (!engine.masks()) throw_invalid(engine.rank(), action, "has a group that does not mask; see on_loss");
  for (const int rank : ranks) {
    if (rank < 0 || rank >= engine.ranks())
      throw_invalid(engine.rank(), action,
                    fmt::format("passed rank {}; expected 0 to {}", rank, engine.ranks() - 1));
  }
}

// Survivors see the same masks of each other, so the earliest mark among those is the same for all.
std::vector<Member> members(Engine& engine) {
  check_masks(engine, "members");
  const u64 era = engine.eras().settled;
  const Roll roll(engine);
  const auto is_in = [&](i32 rank) {
    return rank == engine.rank() || !roll.mark(engine.rank(), rank).in(era);
  };
  std::vector<Member> all(engine.ranks());
  for (i32 rank = 0; rank < engine.ranks(); ++rank) {
    core::Mark first{UINT64_MAX};
    for (i32 witness = 0; witness < engine.ranks(); ++witness) {
      const core::Mark mark = roll.mark(witness, rank);
      if (is_in(witness) && mark.in(era)) first.word = std::min(first.word, mark.word);
    }
    if (first.word != UINT64_MAX)
      all[rank] = {true, first.lane(), std::max<u64>(core::number_of(first.sequence()), 1)};
    const bool waits = roll.era_of(rank) > era || roll.word(core::Word::wish, rank) != 0;
    all[rank].rejoining =
        rank != engine.rank() &&
        (engine.has_replacement(rank) || (waits && engine.watchdog().liveness(rank) != Liveness::dead));
  }
  return all;
}

void mask(Engine& engine, i32 rank, Stream stream) {
  check_masks(engine, "mask", std::array{rank});
  launch(engine, "mask", stream, [&](core::RollCall& call) { call.rank_to_mask = rank; });
}

void list_masked(Engine& engine, const View& flags, Stream stream) {
  launch(engine, "list_masked", stream, [&](core::RollCall& call) {
    call.masked = output(engine.backend(), flags, {"flags", {Type::int32}, engine.ranks(), 1});
  });
}

void flag_lost_tokens(Engine& engine, const Route& route, const View& flags, Stream stream) {
  launch(engine, "flag_lost_tokens", stream, [&](core::RollCall& call) {
    check_route(engine, route);
    core::Call along;
    follow(along, route);
    call.tokens = along.header.tokens;
    call.picks = route.picks;
    call.plan = along.plan;
    call.ledger = along.ledger;
    call.lost = output(engine.backend(), flags, {"flags", {Type::byte}, route.tokens, 1});
  });
}

}  // namespace ferry::runtime
