#include <gtest/gtest.h>

#include "core/message.hpp"
#include "harness/numbers.hpp"

namespace ferry::core {
namespace {

void expect_pieces_to_cover(const Format& format, const Shape& shape) {
  i32 bytes = 0;
  i32 scales = 0;
  for (i32 piece = 0; piece < format.pieces(); ++piece) {
    ASSERT_EQ(format.bytes_of(piece).first, bytes);
    ASSERT_EQ(format.scales_of(piece).first, scales);
    ASSERT_TRUE(format.bytes_of(piece).size == 0 || bytes % 128 == 0);
    bytes += format.bytes_of(piece).size;
    scales += format.scales_of(piece).size;
  }
  EXPECT_EQ(bytes, shape.row_bytes);
  EXPECT_EQ(scales, shape.scales);
}

void expect_rings_to_fit(const Format& format, const Shape& shape, const WindowLayout& window) {
  for (const Way way : {Way::ahead, Way::streamed, Way::wide, Way::direct, Way::relayed}) {
    if (way == Way::relayed && shape.each_row) continue;
    const Ring& ring = format.ring(way);
    EXPECT_GE(ring.slots.value(), shape.each_row ? shape.picks : 1);
    EXPECT_LE(ring.slots.value(), window.max_slots());
    EXPECT_LE(i64{ring.slots.value()} * ring.slot_bytes,
              way == Way::relayed ? window.chute_ring_bytes() : window.ring_bytes());
    EXPECT_LE(ring.note_offset + format.note_bytes(), ring.slot_bytes);
    EXPECT_GE(ring.note_offset, way == Way::direct ? 0 : format.bytes_of(0).size);
  }
}

TEST(Format, AnyRowFitsAnyRing) {
  for (i64 seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    harness::Dice dice(seed);
    const bool combine = dice.chance();
    const Shape shape{.operation = combine ? Operation::combine : Operation::dispatch,
                      .scale_size = static_cast<u8>(1U << dice.below(4)),
                      .weights = dice.chance(),
                      .each_row = combine && dice.chance(),
                      .row_bytes = 1 + dice.size(21),
                      .scales = combine ? 0 : dice.size(16),
                      .picks = 1 + dice.below(kMaxPicks)};
    const WindowLayout window(1 + dice.size(8), dice.size(28), dice.size(24));
    const Format format(shape, window);
    expect_pieces_to_cover(format, shape);
    expect_rings_to_fit(format, shape, window);
  }
}

}  // namespace
}  // namespace ferry::core
