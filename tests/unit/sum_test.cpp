#include "cpu/sum.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cstring>

#include "cpu/scratch.hpp"
#include "harness/numbers.hpp"

namespace ferry::cpu {
namespace {

// Every 16-bit pattern, a rest that only short runs cover, and a tail that no vector does.
constexpr i32 kCount = (1 << 16) + 48 + 13;

void check_sum(Type type, const std::vector<float>& weights, Cache cache, std::size_t first,
               float factor = 1) {
  const std::size_t size = size_of(type);
  std::vector<std::vector<byte>> rows;
  std::vector<core::Term> terms;
  std::vector<float> totals(kCount);
  for (const float weight : weights) {
    std::vector<byte>& row = rows.emplace_back(kCount * size);
    for (i32 i = 0; i < kCount; ++i) {
      const u64 noise = harness::hash({std::ssize(rows), i});
      const auto bits = static_cast<u32>(size == 4 ? noise : (rows.size() == 1 ? i : noise) & 0xffffU);
      std::memcpy(&row[i * size], &bits, size);
      totals[i] = std::fma(weight, harness::value_of(bits, type), totals[i]);
    }
    terms.push_back({row.data(), weight});
  }
  Scratch<kCacheLine> memory((first + kCount) * size);
  const std::span out(memory.data() + first * size, kCount * size);
  std::ranges::fill(out, byte{0x55});
  sum(terms, {out.data(), cache}, static_cast<i32>(out.size()), type, factor);
  for (i32 i = 0; i < kCount; ++i) {
    u32 bits = 0;
    std::memcpy(&bits, &out[i * size], size);
    ASSERT_EQ(bits, harness::bits_of(totals[i] * factor, type))
        << "element " << i << " of " << weights.size() << " rows";
  }
}

TEST(Sum, EveryInstructionSetGivesTheReferenceBits) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    for (const Type type : {Type::bfloat16, Type::float16, Type::float32}) {
      for (const std::vector<float>& weights :
           {std::vector<float>{}, {1}, {0.5F}, {1.00048828125F}, {1, 1}, {0.3F, -1.7F, 1e-3F}}) {
        check_sum(type, weights, Cache::keep, 0);
      }
      for (const std::size_t first : {0, 1}) check_sum(type, {0.3F, -1.7F}, Cache::bypass, first);
      for (const float factor : {0.0F, -2.3F}) check_sum(type, {0.3F, -1.7F}, Cache::keep, 0, factor);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace ferry::cpu
