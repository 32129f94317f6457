// What Ferry throws.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "ferry/export.hpp"
#include "ferry/timeout.hpp"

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

/// A rank missed a deadline, or died. Every later call throws this again until `Group::reset`. In a
/// group that masks, only the lost rank itself throws it, until `Group::rejoin`.
class FERRY_API Timeout : public Error {
 public:
  using Error::Error;
  Timeout(const std::string& message, TimeoutRecord record)
      : Error(message, record.missing.at(0).rank),
        record_(std::make_shared<TimeoutRecord>(std::move(record))) {}

  /// Null if it was a rendezvous that timed out, and no call.
  [[nodiscard]] const TimeoutRecord* record() const noexcept { return record_.get(); }

 private:
  std::shared_ptr<const TimeoutRecord> record_;
};

/// The operating system or the GPU driver could not do what was asked, on this rank or on `culprit()`.
class FERRY_API SystemError : public Error {
  using Error::Error;
};

}  // namespace ferry
