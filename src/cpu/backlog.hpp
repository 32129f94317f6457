// A piece that a thread copies bit by bit, while it works out where the next ones go, or sums another.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/copy.hpp"
#include "ferry/dispatch.hpp"

namespace ferry::cpu {

// A core has only a dozen or so lines on their way to memory, and looks only a few hundred instructions
// ahead. If it copied a row in one go, it would do nothing else meanwhile, and then leave memory idle.
class Backlog {
 public:
  // Finishes the piece before. `from` must stay as it is until this one is finished in turn. It is
  // prefetched up to byte `horizon`.
  void add(const byte* from, std::span<const Place> places, i32 bytes, i32 horizon) {
    finish();
    from_ = from;
    std::ranges::copy(places, places_.begin());
    count_ = places.size();
    bytes_ = bytes;
    horizon_ = horizon;
    done_ = 0;
    // There will be about as many chances to go on as there were with the piece before.
    const auto parts =
        static_cast<i32>(std::clamp<u64>(std::exchange(chances_, 0), 1, bytes / kPartBytes + 1));
    part_ = round_up(ceil_div(bytes, parts), kPartBytes);
  }

  void go_on() {
    ++chances_;
    if (done_ < bytes_) copy_until(std::min(done_ + part_, bytes_));
  }

  void finish() {
    if (done_ < bytes_) copy_until(bytes_);
  }

 private:
  void copy_until(i32 end) {
    copy_part_(from_, {places_.data(), count_}, std::exchange(done_, end), end, horizon_);
  }

  CopyPart copy_part_ = best_copy_part();
  const byte* from_ = nullptr;
  std::array<Place, kMaxPicks> places_{};
  std::size_t count_ = 0;
  i32 bytes_ = 0;
  i32 horizon_ = 0;
  i32 done_ = 0;
  i32 part_ = 0;
  u64 chances_ = 0;
};

}  // namespace ferry::cpu
