// Reads a rank's flight recorder from its device, and writes it out. docs/troubleshooting.md has the format.
#pragma once

#include <filesystem>
#include <vector>

#include "backend/backend.hpp"

namespace ferry::runtime {

class Recorder {
 public:
  // `group` is the same on every rank. `first` is lane 0, whose state is followed by the others'.
  Recorder(backend::Backend& backend, u64 group, const core::Lane& first)
      : backend_(&backend), group_(group), first_(first) {}

  [[nodiscard]] std::vector<Traffic> traffic() const;
  // Returns the file, which replaces this rank's earlier one for the group.
  [[nodiscard]] std::filesystem::path dump(const std::filesystem::path& directory,
                                           const Timeout* failure) const;

 private:
  template <class T>
  std::vector<T> read(void* from, std::size_t count) const;

  backend::Backend* backend_;
  u64 group_;
  core::Lane first_;
};

}  // namespace ferry::runtime
