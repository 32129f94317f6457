// Picks that a model made, from a `.npy` or a safetensors file. docs/models.md has the formats.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace ferry::bench {

struct Recording {
  std::string name;  // of the tensor, if it has one
  int ranks = 0;     // 0 here and below: the file does not say
  int experts = 0;
  int hidden = 0;
  int picks = 0;
  std::vector<std::int64_t> ids;  // by rank, token and pick
};

// `layer` is an index in a .npy, a tensor's name or a part of it, or empty for the first. Throws what is
// wrong with the file.
Recording read_recording(const std::filesystem::path& path, const std::string& layer);

}  // namespace ferry::bench
