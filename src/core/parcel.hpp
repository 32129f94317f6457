// The queue through which a rank's calls hand their writes for other nodes to its proxy. It lies in host
// memory.
#pragma once

#include <bit>

#include "core/portable.hpp"

namespace ferry::core {

enum class Order : u8 {
  strict,
  loose,    // A ring's messages and credits may pass each other. Their sender will `nudge` before it waits or
            // ends.
  patient,  // Strict, but another is likely to follow at once, and they may as well cross together.
};

// What a flag vouches for, in an outbox.
struct Cargo {
  const void* data = nullptr;
  i32 bytes = 0;
  Order order = Order::strict;
  bool in_ring = false;
};

// Bytes of an outbox that are ready, if any, and the flag to set behind them.
struct alignas(32) Parcel {
  struct Label {
    u16 words;  // of 4 bytes. A slot, and the largest counts, have fewer than 2^16.
    Order order;
    bool in_ring = false;
    u32 ticket = 0;  // its place in the queue, plus 1
  };

  const byte* data;
  u64* flag;
  u64 value;
  u64 label;  // released last

  FERRY_HD static u64 word_of(Label label) { return std::bit_cast<u64>(label); }
  static Label label_of(u64 word) { return std::bit_cast<Label>(word); }
};

struct ParcelQueue {
  static constexpr u64 kParcels = 16 << 10;

  alignas(128) u64 taken;
  u64 rounds;  // grows for as long as the proxy runs
  // A CPU calls this to have its parcels taken, and at the latest after `batch` of them. A GPU is polled, and
  // outruns the network, which makes its batches.
  alignas(128) void (*rouse)(void* proxy);
  void* proxy;
  u64 batch;
  alignas(128) Parcel parcels[kParcels];
};

// The senders' side, in the device's own memory.
struct Tickets {
  u64 issued;
  u64 taken;  // as last read: a GPU takes microseconds to ask the host
  // What long waits have seen of the proxy: its `rounds`, when they last grew, and when it last stood still.
  u64 rounds;
  u64 ran_ns;
  u64 still_ns;
};

FERRY_HD void nudge([[maybe_unused]] const ParcelQueue& queue) {
#ifndef __CUDA_ARCH__
  queue.rouse(queue.proxy);
#endif
}

FERRY_HD bool is_half_empty(ParcelQueue& queue, Tickets& tickets) {
  return load_relaxed<Scope::rank>(tickets.issued) < load_relaxed(queue.taken) + ParcelQueue::kParcels / 2;
}

// A release store that has yet to be made.
struct Release {
  u64* word;
  u64 value;
};

// Fills the queue's next entry, but for its label. The proxy takes parcels in the order of their tickets,
// whatever the network does. So this waits for no peer.
FERRY_HD Release wrap(ParcelQueue& queue, Tickets& tickets, Release flag, const Cargo& cargo) {
  const u64 place = add_relaxed(tickets.issued, u64{1});
  while (place >= load_acquire<Scope::rank>(tickets.taken) + ParcelQueue::kParcels) {
    nudge(queue);
    store_release(tickets.taken, load_acquire(queue.taken));
  }
  Parcel& entry = queue.parcels[place % ParcelQueue::kParcels];
  entry.data = static_cast<const byte*>(cargo.data);
  entry.flag = flag.word;
  entry.value = flag.value;
  return {&entry.label, Parcel::word_of({static_cast<u16>(cargo.bytes / 4), cargo.order, cargo.in_ring,
                                         static_cast<u32>(place + 1)})};
}

// Once a parcel's label has been released.
FERRY_HD void nudge_if_due([[maybe_unused]] const ParcelQueue& queue, [[maybe_unused]] u64 word) {
#ifndef __CUDA_ARCH__
  const Parcel::Label label = Parcel::label_of(word);
  if (label.order != Order::loose || label.ticket % queue.batch == 0) nudge(queue);
#endif
}

}  // namespace ferry::core
