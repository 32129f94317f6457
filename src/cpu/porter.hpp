// One CPU thread as a porter of the permutes. See core/permute.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/sum.hpp"

namespace ferry::cpu {

struct OneLane {
  static constexpr i32 kLanes = 1;
  static constexpr bool kSumsAside = true;

  static i32 lane() { return 0; }
  static void sync() {}
  static u32 vote(bool yes) { return yes ? 1 : 0; }
  static void converge() {}
  static i32 common(i32 value) { return value; }
  static u32 total(u32 value) { return value; }
  static u32 most(u32 value) { return value; }
  static u32 total_below(u32 /*value*/) { return 0; }
  static u32 alike(i32 /*key*/) { return 1; }
  static void prefetch_word(const void* /*word*/) {}
  static void fetch_word(const void* /*word*/) {}
  static void start_copy(byte* table, const byte* from, i32 bytes) { std::copy_n(from, bytes, table); }
  static void await_copies() {}
  static void credit(u64& flag, u64 value) { core::store_release(flag, value); }
  static u32 sign_out(u32& word) { return core::add_acq_rel(word, 1U); }
};

class Porter : public OneLane {
 public:
  struct Piece {
    const byte* row;
    i32 bytes;

    void put(byte* to) const { std::memcpy(to, row, bytes); }
  };

  static Piece take(const byte* row, i32 bytes) { return {row, bytes}; }
  static void await_launch_before() {}

  static void sum(byte* out, const core::Term* terms, i32 count, i32 bytes, Type type, float factor) {
    cpu::sum({terms, static_cast<std::size_t>(count)}, {out}, bytes, type, factor);
  }

  template <class Entry>
  Entry* list() {
    return reinterpret_cast<Entry*>(list_.data());
  }

 private:
  alignas(core::Term) std::array<byte, sizeof(core::Term) * 2 * kMaxPicks> list_{};
};

}  // namespace ferry::cpu
