// Starts the ranks of a group on this machine.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ferry/rendezvous.hpp"

namespace ferry::harness {

enum class Ranks : std::uint8_t { threads, processes };

// Runs `body` on each rank, and returns whether all returned true. An exception is printed, and is false.
//
// Ranks run in children of the caller. CUDA does not survive a fork, so the caller itself never touches it,
// and can launch again. With FERRY_TEST_NO_FORK set, threads are the caller's own: CUDA, which takes a second
// to start, then starts once, but no later launch can have processes.
// The process of rank `killed` must end by SIGKILL instead.
bool launch(int ranks, Ranks kind, const std::function<bool(const Membership&)>& body, int killed = -1);

// For `ferry::rendezvous`.
std::string random_token();

// For one machine to play several nodes. The last may be smaller.
std::string node_of(int rank, int ranks_a_node);

// `ferry::cuda_devices`, asked in a child.
int count_gpus();

// Every rank's `value`.
template <class T>
std::vector<T> gather(const Membership& membership, const T& value) {
  std::vector<T> all(membership.ranks);
  membership.all_gather(std::as_bytes(std::span(&value, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

inline void barrier(const Membership& membership) { gather(membership, char{}); }

}  // namespace ferry::harness
