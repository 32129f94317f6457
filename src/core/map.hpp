// Where the ranks lie, as one of them sees it.
//
// A token crosses to another node once, to one rank there: its sender's *gateway*. The ranks outside a node
// take its ranks in turn, so between nodes of one size, a rank's gateways have its own place.
#pragma once

#include "core/portable.hpp"

namespace ferry::core {

inline constexpr i16 kNoRank = -1;

// Of one rank.
struct Whereabouts {
  i16 node;
  i16 place;      // among the ranks of this node if it is one, and otherwise among all the rest
  i16 gateway;    // of this rank, on its node. None for this node, and for one with a single rank.
  i16 forwarder;  // its gateway on this node, or none likewise
};

// Empty unless the group goes once a node, and has several nodes, and one of them has several ranks.
struct Map {
  const Whereabouts* ranks = nullptr;
  i32 neighbors = 0;  // the ranks of this node
  i32 name = 0;       // a hash of the nodes. 0 in a group that masks, where no rank may depend on a third.
};

}  // namespace ferry::core
