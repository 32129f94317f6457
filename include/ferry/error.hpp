// What Ferry throws.
#pragma once

#include <stdexcept>
#include <string>

#include "ferry/export.hpp"

namespace ferry {

class FERRY_API Error : public std::runtime_error {
 public:
  static constexpr int kNoRank = -1;

  explicit Error(const std::string& message, int culprit = kNoRank)
      : std::runtime_error(message), culprit_(culprit) {}

  /// The rank at fault, or `kNoRank`.
  [[nodiscard]] int culprit() const noexcept { return culprit_; }

 private:
  int culprit_;
};

/// This rank's arguments are wrong. Its peers refuse the same call, and the group goes on working.
class FERRY_API InvalidArgument : public Error {
  using Error::Error;
};

/// The ranks compared their calls and all turned this one down. The group goes on working.
class FERRY_API Refused : public Error {
  using Error::Error;
};

/// A rank missed a deadline. Every later call throws this again until `Group::reset`.
class FERRY_API Timeout : public Error {
  using Error::Error;
};

/// The operating system or the GPU driver could not do what was asked, on this rank or on `culprit()`.
class FERRY_API SystemError : public Error {
  using Error::Error;
};

}  // namespace ferry
