// Picks that a model made, from a `.npy` or a safetensors file. docs/models.md has the formats.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace ferry::bench {

struct Recording {
  int ranks = 0;  // 0 here and below: the file does not say
  int experts = 0;
  int hidden = 0;
  int picks = 0;
  std::vector<std::int64_t> ids;  // by rank, token and pick
};

// `layer` is a tensor's name or an index, or empty for the first. Throws what is wrong with the file.
Recording read_recording(const std::filesystem::path& path, const std::string& layer);

}  // namespace ferry::bench
