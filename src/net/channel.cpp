#include "net/channel.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "ferry/error.hpp"

namespace ferry::net {
namespace {

// It is followed by its flags, and then by its pieces: each a range and its bytes.
struct Manifest {
  u32 writes;
  u32 flags;
  u32 pieces;
  u32 applied;  // a receipt for the other direction
};

struct Flag {
  u64 offset;
  u64 value;
};

// Large enough to fill a link, and small enough that the first rows are not held up by the last.
constexpr u64 kBatchBytes = 1 << 20;
constexpr u32 kBatchFlags = 512;

// Walks through the bytes of a manifest.
class Sheet {
 public:
  explicit Sheet(byte* start) : start_(start) {}

  [[nodiscard]] u64 used() const { return used_; }
  [[nodiscard]] bool fits(u64 bytes) const { return bytes <= Berth::kManifestBytes - used_; }

  byte* next(u64 bytes) {
    if (!fits(bytes)) throw SystemError("a manifest that is too long");
    return start_ + std::exchange(used_, used_ + round_up<u64>(bytes, 16));
  }
  template <class T>
  void write(const T& value) {
    std::memcpy(next(sizeof value), &value, sizeof value);
  }
  // A copy, since the peer could change it after it has been checked.
  template <class T>
  T read() {
    T value;
    std::memcpy(&value, next(sizeof value), sizeof value);
    return value;
  }

 private:
  byte* start_;
  u64 used_ = 0;
};

}  // namespace

void Channel::add(const Item& item) {
  // A header waits for its rows, unless they have overtaken it.
  const bool overtaken = std::exchange(after_rows_, item.in_ring) && item.bytes > 0;
  const Clock::time_point due = overtaken ? Clock::time_point() : item.due;
  due_ = items_.empty() ? due : std::min(due_, due);
  if (item.order == core::Order::loose) {
    // A GPU's warps fill a ring out of order. Credits go first, and then the slots by lap and place.
    const auto turn = [](const Item& of) { return std::tuple(of.bytes != 0, of.value, of.flag); };
    const auto loose = items_.begin() + static_cast<std::ptrdiff_t>(settled_);
    items_.insert(std::ranges::upper_bound(loose, items_.end(), turn(item), {}, turn), item);
  } else if (item.bytes == 0 && !items_.empty() && items_.back().flag == item.flag) {
    items_.back().value = item.value;  // so that pulses do not pile up for a peer that takes nothing
  } else {
    items_.push_back(item);
    settled_ = items_.size();
  }
}

bool Channel::send(Wire& wire) {
  bool posted = false;
  if (!is_open()) return posted;
  for (;; posted = true) {
    if (writes_.empty() && has_room() && is_due()) pack(wire.max_write_bytes());
    if (writes_.empty() || !wire.write(writes_.front())) break;
    writes_.pop_front();
  }
  if (!word_due_) return posted;
  if (!wire.write(write_of({{berth_.spare_word(), sizeof(u64)}}, *word_due_, applied_))) return posted;
  word_due_.reset();
  reported_ = applied_;
  return true;
}

void Channel::pack(u64 max_write_bytes) {
  byte* const start = berth_.out + berth_.manifest(sent_);
  Sheet sheet(start);
  Manifest manifest{0, 0, 0, reported_ = applied_};
  sheet.write(manifest);
  runs_.clear();
  const bool rings_apart = berth_.ring_shift != 0 || rings_there_;
  for (u64 bytes = 0; !items_.empty() && bytes < kBatchBytes && manifest.flags < kBatchFlags;
       items_.pop_front()) {
    const Item& item = items_.front();
    bytes += item.bytes;
    settled_ -= settled_ > 0 ? 1 : 0;
    if (item.order != core::Order::loose) unconfirmed_.at(sent_ % Berth::kBatches).push_back(item);
    if (item.bytes > 0) runs_.push_back({{item.offset, item.bytes}, item.in_ring && rings_apart});
    sheet.write(Flag{item.flag, item.value});
    ++manifest.flags;
  }

  // Neighboring slots of a ring become one write.
  std::ranges::sort(runs_, {}, &Run::offset);
  for (auto next = runs_.begin(); next != runs_.end();) {
    Run run = *next++;
    for (; next != runs_.end() && next->offset == run.offset + run.bytes && next->apart == run.apart; ++next)
      run.bytes += next->bytes;
    if (!run.apart && sheet.fits(sizeof(Range) + run.bytes)) {
      sheet.write<Range>(run);
      std::memcpy(sheet.next(run.bytes), berth_.out + run.offset, run.bytes);
      ++manifest.pieces;
      continue;
    }
    for (u64 done = 0; done < run.bytes; done += max_write_bytes, ++manifest.writes)
      queue({{run.offset + done, std::min(max_write_bytes, run.bytes - done)}, run.apart}, Immediate::data);
  }
  Sheet(start).write(manifest);
  queue({{berth_.manifest(sent_), sheet.used()}}, Immediate::manifest);
  ++sent_;
}

Write Channel::write_of(Run run, Immediate::Kind kind, u32 number) const {
  const Entrance berth = there_.value_or(Entrance{});
  return {.rank = peer_,
          .from = berth_.out + run.offset + (run.apart ? berth_.ring_shift : 0),
          .to = run.apart ? rings_there_.value_or(berth) : berth,
          .offset = run.offset,
          .bytes = static_cast<u32>(run.bytes),
          .immediate = Immediate{me_, kind, number, tenancy_}.word(),
          .vital = kind < Immediate::receipt};
}

void Channel::queue(Run run, Immediate::Kind kind) { writes_.push_back(write_of(run, kind, sent_)); }

// Receipts overtake each other too.
void Channel::confirm(u32 applied) {
  const u32 more = (applied - confirmed_) % Immediate::kNumbers;
  if (more > sent_ - confirmed_) return;
  for (const u32 end = confirmed_ + more; confirmed_ != end; ++confirmed_) {
    std::vector<Item>& items = unconfirmed_.at(confirmed_ % Berth::kBatches);
    for (const Item& item : items) hooks_.confirmed(berth_.in, item.flag, item.value);
    items.clear();
  }
}

bool Channel::take(Immediate immediate) {
  if (immediate.kind > Immediate::farewell) throw SystemError("a write of no known kind");
  if (immediate.kind >= Immediate::receipt) {
    const u32 before = confirmed_;
    confirm(immediate.number);
    if (immediate.kind == Immediate::ping) say(Immediate::receipt);
    peer_has_left_ |= immediate.kind == Immediate::farewell;
    return confirmed_ != before;
  }
  if ((immediate.number - applied_) % Immediate::kNumbers >= Berth::kBatches)
    throw SystemError(
        fmt::format("batch {} where {} was due", immediate.number, applied_ % Immediate::kNumbers));
  Arrival& arrival = arrivals_.at(immediate.number % Berth::kBatches);
  arrival.manifest |= immediate.kind == Immediate::manifest;
  arrival.writes += immediate.kind == Immediate::data ? 1 : 0;

  const u32 before = applied_;
  while (apply_next()) ++applied_;
  if (applied_ - reported_ >= Berth::kBatches / 2) say(Immediate::receipt);
  return applied_ != before;
}

void Channel::check(Range range) const {
  if (range.offset > berth_.box_bytes || range.bytes > berth_.box_bytes - range.offset) {
    throw SystemError(
        fmt::format("{} bytes for offset {} of a box of {}", range.bytes, range.offset, berth_.box_bytes));
  }
}

bool Channel::apply_next() {
  Arrival& arrival = arrivals_.at(applied_ % Berth::kBatches);
  if (!arrival.manifest) return false;
  Sheet sheet(berth_.in + berth_.manifest(applied_));
  const auto manifest = sheet.read<Manifest>();
  if (arrival.writes < manifest.writes) return false;
  arrival = {};
  confirm(manifest.applied);

  Sheet flags = sheet;
  sheet.next(u64{manifest.flags} * sizeof(Flag));
  for (u32 i = 0; i < manifest.pieces; ++i) {
    const auto piece = sheet.read<Range>();
    check(piece);
    std::memcpy(berth_.in + piece.offset, sheet.next(piece.bytes), piece.bytes);
  }
  for (u32 i = 0; i < manifest.flags; ++i) {
    const auto flag = flags.read<Flag>();
    check({flag.offset, sizeof(u64)});
    if (flag.offset % sizeof(u64) != 0) throw SystemError(fmt::format("a flag at offset {}", flag.offset));
    hooks_.inspect(berth_.in, flag.offset, flag.value);
    core::store_release(*reinterpret_cast<u64*>(berth_.in + flag.offset), flag.value);
  }
  return true;
}

}  // namespace ferry::net
