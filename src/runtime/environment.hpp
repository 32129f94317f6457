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

inline std::optional<bool> switch_of(const char* variable) {
  const std::string text = given_or_set({}, variable);
  if (text.empty()) return std::nullopt;
  if (text != "0" && text != "1" && text != "false" && text != "true")
    throw InvalidArgument("ferry: " + std::string(variable) + " is '" + text + "'; expected 0 or 1");
  return text == "1" || text == "true";
}

inline std::string token_of(std::string_view given) { return given_or_set(given, "FERRY_TOKEN"); }

inline GroupOptions with_environment(GroupOptions options) {
  options.node = given_or_set(options.node, "FERRY_NODE");
  options.provider = given_or_set(options.provider, "FERRY_PROVIDER");
  options.interface = given_or_set(options.interface, "FERRY_INTERFACE");
  if (!options.gpu_direct) options.gpu_direct = switch_of("FERRY_GPU_DIRECT");
  return options;
}

}  // namespace ferry::runtime
