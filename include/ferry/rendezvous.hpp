// How ranks find each other. Only set-up and `Group::reset` use this; rows never do.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "ferry/export.hpp"

namespace ferry {

/// Fills `all` with every rank's `mine`, in rank order. All ranks pass the same size.
using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

/// One rank's place among the others. Make one from MPI or torch.distributed, or with the functions below.
struct Membership {
  int rank = 0;
  int ranks = 1;
  AllGather all_gather;
};

inline constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::seconds(100);

/// Meets the other ranks at `address`: `host:port` for TCP, or `@name` for a local socket. Rank 0 listens.
FERRY_API Membership rendezvous(std::string_view address, int rank, int ranks,
                                std::chrono::milliseconds timeout = kDefaultTimeout);

/// Memberships for `ranks` threads of this process, one each.
FERRY_API std::vector<Membership> thread_rendezvous(int ranks,
                                                    std::chrono::milliseconds timeout = kDefaultTimeout);

}  // namespace ferry
