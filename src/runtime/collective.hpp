// Steps of set-up that the ranks take together, and that fail on all of them if they fail on one.
#pragma once

#include <fmt/format.h>

#include <array>
#include <exception>
#include <string_view>
#include <vector>

#include "core/portable.hpp"
#include "ferry/error.hpp"
#include "ferry/rendezvous.hpp"

namespace ferry::runtime {

// Text of a fixed size, to be sent as bytes.
template <std::size_t kSize>
struct Text {
  std::array<char, kSize> letters{};

  Text() = default;
  explicit Text(std::string_view text) { text.copy(letters.data(), kSize - 1); }
  [[nodiscard]] std::string_view view() const {
    const std::string_view all(letters.data(), kSize);
    return all.substr(0, all.find('\0'));
  }
};

// Runs `step` here, and returns every rank's result.
template <class Step>
auto gather(const Membership& membership, Step step) {
  using Result = decltype(step());
  static_assert(std::is_trivially_copyable_v<Result>);
  enum class Outcome : u8 { ok, invalid, failed };
  struct Entry {
    Result result{};
    Outcome outcome = Outcome::ok;
    Text<256> error;
  };

  Entry mine;
  try {
    mine.result = step();
  } catch (const std::exception& error) {
    mine.outcome =
        dynamic_cast<const InvalidArgument*>(&error) != nullptr ? Outcome::invalid : Outcome::failed;
    mine.error = Text<256>(error.what());
  }
  std::vector<Entry> entries(membership.ranks, mine);
  if (membership.ranks > 1) {
    membership.all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(entries)));
  }

  std::vector<Result> results;
  results.reserve(entries.size());
  for (const Entry& entry : entries) {
    const auto rank = static_cast<int>(results.size());
    if (entry.outcome != Outcome::ok) {
      const std::string message = fmt::format("ferry: rank {}: set-up failed on rank {}: {}", membership.rank,
                                              rank, entry.error.view());
      if (entry.outcome == Outcome::invalid) throw InvalidArgument(message, rank);
      throw SystemError(message, rank);
    }
    results.push_back(entry.result);
  }
  return results;
}

// Runs `step` here, and returns once every rank has.
template <class Step>
void together(const Membership& membership, Step step) {
  gather(membership, [&] {
    step();
    return u8{};
  });
}

}  // namespace ferry::runtime
