// Everything that the library reads from the environment. An argument that is set wins over its variable.
#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

#include "ferry/group.hpp"

namespace ferry::runtime {

inline std::string given_or_set(std::string_view given, const char* variable) {
  const char* const text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): Ferry sets none
  return std::string(given.empty() && text != nullptr ? text : given);
}

// Throws if the variable is malformed, so call it where the peers will hear of that.
inline bool gpu_direct_of(std::optional<bool> given) {
  if (given) return *given;
  const std::string text = given_or_set({}, "FERRY_GPU_DIRECT");
  if (text == "0" || text == "false") return false;
  if (text.empty() || text == "1" || text == "true") return true;
  throw InvalidArgument("FERRY_GPU_DIRECT is '" + text + "'; expected 0 or 1");
}

inline std::string token_of(std::string_view given) { return given_or_set(given, "FERRY_TOKEN"); }

inline GroupOptions with_environment(GroupOptions options) {
  options.node = given_or_set(options.node, "FERRY_NODE");
  options.provider = given_or_set(options.provider, "FERRY_PROVIDER");
  options.interface = given_or_set(options.interface, "FERRY_INTERFACE");
  return options;
}

}  // namespace ferry::runtime
