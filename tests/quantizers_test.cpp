// Rows that are cast to FP8 on their way out.
#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr int kGroup = 128;

// The nearest E4M3 code, found by trying them all. A tie goes to the even one.
std::uint8_t nearest_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const double magnitude = std::min(std::fabs(value), 448.0F);
  const auto error = [&](int code) {
    return std::fabs(magnitude - (code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10)));
  };
  int best = 0;
  for (int code = 1; code < 0x7f; ++code) {
    if (error(code) < error(best) || (error(code) == error(best) && code % 2 == 0)) best = code;
  }
  return static_cast<std::uint8_t>(best + (std::signbit(value) ? 0x80 : 0));
}

struct Case {
  Type type;
  int hidden;
  Quantizer quantizer;

  // The first rows hold what breaks quantizers, and the rest noise over many octaves.
  [[nodiscard]] float element(int rank, int token, int column) const {
    const std::uint64_t noise = harness::hash({rank, token, column});
    const std::array<float, 5> odd{0, 1e-30F, 3e38F, INFINITY, NAN};
    if (token < std::ssize(odd) && (token < 2 || noise % 50 == 0))
      return harness::rounded(odd.at(token), type);
    return harness::rounded(std::ldexp(harness::unit(noise) - 0.5F, static_cast<int>(noise % 16) - 10), type);
  }

  void append(int rank, int token, Bytes& rows, Bytes& scales) const {
    const int groups = quantizer == Quantizer::fp8_ue8m0 ? (hidden + 511) / 512 * 4 : (hidden + 127) / 128;
    for (int first = 0; first < groups * kGroup; first += kGroup) {
      const int end = std::min(hidden, first + kGroup);
      float largest = 1e-4F;
      for (int i = first; i < end; ++i) largest = std::fmax(largest, std::fabs(element(rank, token, i)));
      largest = std::min(largest, std::numeric_limits<float>::max());
      float scale = largest * (1.0F / 448);
      float factor = 448 / largest;
      const int exponent = static_cast<int>(std::ceil(std::log2(static_cast<double>(scale))));
      if (quantizer != Quantizer::fp8) {
        scale = std::ldexp(1.0F, exponent);
        factor = std::ldexp(1.0F, -exponent);
      }
      for (int i = first; i < end; ++i) rows.push_back(nearest_e4m3(element(rank, token, i) * factor));
      if (quantizer == Quantizer::fp8_ue8m0) {
        scales.push_back(static_cast<std::uint8_t>(127 + exponent));
      } else {
        std::ranges::copy(std::bit_cast<std::array<std::uint8_t, 4>>(scale), std::back_inserter(scales));
      }
    }
  }
};

void check(Rank& r, Group& group, const Case& c, Launch launch, bool bounded = false) {
  constexpr int kTokens = 7;
  const Scenario scenario = uniform({kTokens, kTokens}, 4, {3, 0, 2});
  Bytes input;
  for (int i = 0; i < kTokens * c.hidden; ++i) {
    const std::uint32_t bits = harness::bits_of(c.element(r.rank, i / c.hidden, i % c.hidden), c.type);
    for (int byte = 0; byte < size_of(c.type); ++byte) input.push_back(bits >> 8 * byte & 0xffU);
  }
  const Array x = r.machine->upload(input, c.type, kTokens, c.hidden);
  const Array picks = r.machine->upload(scenario.ids[r.rank], Type::int64, kTokens, 3);
  // Rank 1 holds two of the picks, and so gets every row twice.
  const int count = (r.rank + 1) * 2 * kTokens;
  const Received received = group.dispatch({.rows = x, .quantizer = c.quantizer},
                                           {.picks = picks,
                                            .experts = 4,
                                            .layout = Layout::expanded,
                                            .max_tokens = bounded ? kTokens : 0,
                                            .max_rows = bounded ? count : 0},
                                           launch);

  Bytes rows;
  Bytes scales;
  for (int row = 0; row < count; ++row) c.append(row / kTokens % 2, row % kTokens, rows, scales);
  EXPECT_EQ(received.scales.type, c.quantizer == Quantizer::fp8_ue8m0 ? Type::int32 : Type::float32);
  harness::expect_equal(r.machine->download<std::uint8_t>(received.rows), rows, "rows");
  harness::expect_equal(r.machine->download<std::uint8_t>(received.scales), scales, "scales");
}

TEST_P(Suite, QuantizersMatchTheReference) {
  run(2, [](Rank& r) {
    Group group = r.group();
    for (const Quantizer quantizer : {Quantizer::fp8, Quantizer::fp8_power_of_two, Quantizer::fp8_ue8m0}) {
      check(r, group, {Type::bfloat16, 1024, quantizer}, r.launch(Delivery::direct));
      check(r, group, {Type::float16, 208, quantizer}, r.launch(Delivery::staged));
      check(r, group, {Type::bfloat16, 131, quantizer}, r.launch(Delivery::automatic));
      // On a GPU, these senders hold their rows.
      check(r, group, {Type::bfloat16, 7168, quantizer}, {.stream = r.machine->stream(), .sms = 2}, true);
    }
    check(r, group, {Type::float32, 4624, Quantizer::fp8_ue8m0},
          r.launch(Delivery::direct));  // in two pieces
  });
}

}  // namespace
}  // namespace ferry::test
