// The host's side of a group that masks: who is in, and letting ranks back in.
#pragma once

#include "runtime/engine.hpp"

namespace ferry::runtime {

// What a rank's window says of the masks and eras of all ranks, at one moment.
class Roll {
 public:
  explicit Roll(const Engine& engine);

  [[nodiscard]] u64 era_of(i32 rank) const { return core::era_of(finished_[rank]); }
  [[nodiscard]] u64 word(core::Word which, i32 rank) const {
    return words_[rank * static_cast<int>(core::Word::count) + static_cast<int>(which)];
  }
  [[nodiscard]] core::Mark mark(i32 witness, i32 rank) const { return {marks_[witness * ranks_ + rank]}; }

 private:
  std::size_t ranks_;
  std::vector<u64> finished_;
  std::vector<u64> words_;
  std::vector<u64> marks_;
};

// Each throws `InvalidArgument` unless the group masks.
std::vector<Member> members(Engine& engine);
void mask(Engine& engine, i32 rank, Stream stream);
void list_masked(Engine& engine, const View& flags, Stream stream);
void flag_lost_tokens(Engine& engine, const Route& route, const View& flags, Stream stream);
void rejoin(Engine& engine, std::span<const int> ranks, bool wait);
// The dead aside.
void rejoin_all(Engine& engine);

// Throws `InvalidArgument`, in the name of `action`, unless the group masks and has these ranks.
void check_masks(const Engine& engine, std::string_view action, std::span<const int> ranks = {});

}  // namespace ferry::runtime
