// What each rank of a group that masks leaves in the store, for a replacement to find.
#pragma once

#include "runtime/contact.hpp"
#include "runtime/network.hpp"

namespace ferry::runtime {

struct Registration {
  Roster::Card card;
  int node;
  Contact door;
  Network::Introduction network;
  Link link;
  i64 streaming_bytes;  // of one ring
};

void register_rank(const Membership& membership, const Registration& registration);

// Every rank's. Throws unless the store has them all.
std::vector<Registration> registrations(const Membership& membership);

}  // namespace ferry::runtime
