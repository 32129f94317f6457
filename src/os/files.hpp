// Files that are replaced at once.
#pragma once

#include <fcntl.h>

#include <filesystem>
#include <string_view>

#include "os/descriptor.hpp"

namespace ferry::os {

enum class Readers : bool { owner, anyone };

// A reader never sees half of it, unless the machine goes down.
inline void write_file(const std::filesystem::path& path, std::string_view text, Readers readers) try {
  std::filesystem::create_directories(path.parent_path());
  const std::filesystem::path unfinished = std::filesystem::path(path).replace_extension(".part");
  const std::string action = "write " + unfinished.string();
  const mode_t mode = readers == Readers::owner ? 0600 : 0666;
  const Descriptor file(::open(unfinished.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode),
                        action.c_str());
  while (!text.empty()) {
    const ssize_t written = ::write(file.get(), text.data(), text.size());
    if (written < 0 && errno != EINTR) throw_errno(action);
    if (written > 0) text.remove_prefix(written);
  }
  std::filesystem::rename(unfinished, path);
} catch (const std::filesystem::filesystem_error& error) {
  throw SystemError("cannot write " + path.string() + ": " + error.code().message());
}

}  // namespace ferry::os
