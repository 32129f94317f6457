// libfabric, loaded when a group first spans nodes, and the network cards that it offers.
#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>
#include <vector>

namespace ferry::net {

// Its other functions are inline, and go through the objects that these make.
struct Library {
  // Throws `SystemError` if it is not installed.
  static const Library& get();

  // Throws `SystemError` if `result` is an error.
  void check(ssize_t result, std::string_view action) const;

  decltype(&fi_getinfo) getinfo = nullptr;
  decltype(&fi_dupinfo) dupinfo = nullptr;
  decltype(&fi_freeinfo) freeinfo = nullptr;
  decltype(&fi_fabric) fabric = nullptr;
  decltype(&fi_strerror) strerror = nullptr;
};

struct Card {
  std::string provider;
  std::string interface;
  std::string pci;  // as in 0000:3b:00.0, if the provider knows
  std::shared_ptr<fi_info> info;
  std::shared_ptr<fi_info> info_for_gpus = nullptr;  // if it can also reach their memory
  std::size_t listed = 0;                            // its place in libfabric's own order of preference
};

// Those that can do what Ferry needs, the best provider first.
std::vector<Card> cards();

struct Wishes {
  std::string provider;   // empty: the best
  std::string interface;  // empty: the nearest
  std::string device;     // the PCI address of the rank's GPU
  bool one_machine;       // all ranks, so that loopback reaches them
  int turn;               // spreads a node's ranks over cards that are equally near
};

// Throws `SystemError` with the choices that there are, if none fits.
Card choose(const std::vector<Card>& all, const Wishes& wishes);

}  // namespace ferry::net
