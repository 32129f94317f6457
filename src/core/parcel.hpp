// The queue through which a rank's calls hand their writes for other nodes to its proxy. It lies in host
// memory.
#pragma once

#include <bit>
#include <optional>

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

// A flag to set at another node, behind its cargo.
struct Parcel {
  u64* flag;
  u64 value;
  Cargo cargo;
};

// A parcel in the queue. The top byte of each word names the queue's lap, so the words need no order among
// themselves, and a parcel with no cargo needs no fence.
struct alignas(32) Envelope {
  static constexpr u64 kContent = ~u64{0} >> 8U;  // enough for an address

  struct Label {
    u16 words;  // of 4 bytes. A slot, and the largest counts, have fewer than 2^16.
    u16 place;  // in the queue
    Order order;
    bool in_ring;
    u16 top_of_value;
  };

  u64 data;
  u64 flag;
  u64 value;
  u64 label;  // stored last, and released if there is a cargo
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
  alignas(128) Envelope envelopes[kParcels];

  FERRY_HD static u64 lap_of(u64 place) { return (place / kParcels + 1) << 56U; }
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

// A store that has yet to be made.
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
  const auto word = [&](auto content) {
    return (std::bit_cast<u64>(content) & Envelope::kContent) | ParcelQueue::lap_of(place);
  };
  Envelope& envelope = queue.envelopes[place % ParcelQueue::kParcels];
  store_relaxed(envelope.data, word(cargo.data));
  store_relaxed(envelope.flag, word(flag.word));
  store_relaxed(envelope.value, word(flag.value));
  return {&envelope.label,
          word(Envelope::Label{static_cast<u16>(cargo.bytes / 4), static_cast<u16>(place), cargo.order,
                               cargo.in_ring, static_cast<u16>(flag.value >> 56U)})};
}

// The parcel at `place`, once all of its words have come.
inline std::optional<Parcel> unwrap(ParcelQueue& queue, u64 place) {
  Envelope& envelope = queue.envelopes[place % ParcelQueue::kParcels];
  const auto content = [&](u64& word) { return load_acquire(word) ^ ParcelQueue::lap_of(place); };
  const Envelope taken{content(envelope.data), content(envelope.flag), content(envelope.value),
                       content(envelope.label)};
  if ((taken.data | taken.flag | taken.value | taken.label) > Envelope::kContent) return std::nullopt;
  const auto label = std::bit_cast<Envelope::Label>(taken.label);
  return Parcel{std::bit_cast<u64*>(taken.flag),
                taken.value | u64{label.top_of_value} << 56U,
                {std::bit_cast<const void*>(taken.data), label.words * 4, label.order, label.in_ring}};
}

// Once a parcel's label has been stored.
FERRY_HD void nudge_if_due([[maybe_unused]] const ParcelQueue& queue, [[maybe_unused]] u64 word) {
#ifndef __CUDA_ARCH__
  const auto label = std::bit_cast<Envelope::Label>(word);
  if (label.order != Order::loose || (label.place + 1) % queue.batch == 0) nudge(queue);
#endif
}

}  // namespace ferry::core
