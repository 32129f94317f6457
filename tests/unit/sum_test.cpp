#include "cpu/sum.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstring>

#include "cpu/copy.hpp"
#include "harness/numbers.hpp"

namespace ferry::cpu {
namespace {

// Every 16-bit pattern, and a tail that no vector covers.
constexpr i32 kCount = (1 << 16) + 13;

void check_sum(Type type, const std::vector<float>& weights) {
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
  std::vector<byte> out(kCount * size, byte{0x55});
  sum(terms, out.data(), static_cast<i32>(out.size()), type);
  for (i32 i = 0; i < kCount; ++i) {
    u32 bits = 0;
    std::memcpy(&bits, &out[i * size], size);
    ASSERT_EQ(bits, harness::bits_of(totals[i], type))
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
        check_sum(type, weights);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Copy, EveryInstructionSetWritesJustThePiece) {
  std::vector<byte> row(300);
  for (i32 i = 0; i < std::ssize(row); ++i) row[i] = static_cast<byte>(harness::hash({i}) | 1U);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const i32 bytes : {0, 1, 63, 64, 65, 299}) {
      std::vector<byte> memory(1000);
      std::vector<byte> expected = memory;
      for (const i32 place : {3, 512}) std::copy_n(row.begin() + 1, bytes, expected.begin() + place);
      copy(&row[1], std::array{&memory[3], &memory[512]}, bytes);
      EXPECT_EQ(memory, expected) << bytes << " bytes with " << hwy::TargetName(target);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace ferry::cpu
