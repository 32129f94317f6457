// Failures in words: who, what, the value, the limit and the remedy.
#pragma once

#include <string>
#include <string_view>

#include "core/mailbox.hpp"
#include "ferry/group.hpp"

namespace ferry::runtime {

std::string_view name_of(Type type);
std::string_view name_of(Layout layout);
std::string_view name_of(Link link);
std::string_view name_of(core::Operation operation);

void log_to_standard_error(std::string_view line);

// For a mistake of this rank's caller outside a lane's turn, of which no peer hears.
[[noreturn]] void throw_invalid(i32 rank, std::string_view what);
// The same, where `deed` is in words that follow "rank N".
[[noreturn]] void throw_invalid(i32 rank, std::string_view action, std::string_view deed);

// How a line about a call starts.
std::string name_of_call(core::Operation operation, u64 sequence, i32 rank, i32 lane);
// The whole line, as `rank` logs and throws it.
std::string describe(const core::Report& report, i32 rank, i32 lane);

}  // namespace ferry::runtime
