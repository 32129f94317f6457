// How ranks find each other. Only set-up and `Group::reset` use this; rows never do.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ferry/export.hpp"

namespace ferry {

/// Fills `all` with every rank's `mine`, in rank order. All ranks pass the same size.
using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

/// Keys and values that outlive any rank, and that only the job can read. One store serves one group.
struct Store {
  std::function<void(const std::string& key, const std::string& value)> set = nullptr;
  /// Does not wait for the key.
  std::function<std::optional<std::string>(const std::string& key)> get = nullptr;
};

/// A file for each key.
FERRY_API Store directory_store(const std::filesystem::path& directory);

/// One rank's place among the others. Make one from MPI or torch.distributed, or with the functions below.
struct Membership {
  int rank = 0;
  int ranks = 1;
  AllGather all_gather = nullptr;
  /// Where a replacement finds a group that masks. Only set-up uses it.
  Store store = {};
  bool replaces = false;  ///< see `replacement`
};

inline constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::seconds(100);

/// Meets the other ranks at `address`: `host:port` for TCP, or `@name` for a local socket. Rank 0 listens,
/// and admits only those that have its `token`: 16 to 128 random characters. Default: FERRY_TOKEN.
FERRY_API Membership rendezvous(std::string_view address, int rank, int ranks,
                                std::chrono::milliseconds timeout = kDefaultTimeout,
                                std::string_view token = {});

/// The place of a rank whose process has ended, or has closed its group. Building a group with it takes the
/// options that the others have, and waits until they call `Group::rejoin` for this rank.
FERRY_API Membership replacement(Store store, int rank);

/// Memberships for `ranks` threads of this process, one each.
FERRY_API std::vector<Membership> thread_rendezvous(int ranks,
                                                    std::chrono::milliseconds timeout = kDefaultTimeout);

}  // namespace ferry
