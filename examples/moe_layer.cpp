// A whole Mixture-of-Experts layer across four processes, checked against the same layer computed in one.
//
// Rows travel on the GPU if there is one. The router and the experts are plain loops on the host either way,
// to keep the example about Ferry. The harness only starts the processes and copies arrays in and out.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ferry/ferry.hpp>
#include <numeric>
#include <random>

#include "harness/launch.hpp"
#include "harness/machine.hpp"

namespace {

using ferry::Type;
using Floats = std::vector<float>;

constexpr int kRanks = 4;
constexpr int kExperts = 16;
constexpr int kPicks = 4;
constexpr std::size_t kHidden = 256;
constexpr std::size_t kInner = 128;

Floats random_floats(std::size_t count, unsigned seed, float scale) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, scale);
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

Floats multiply(const Floats& matrix, std::span<const float> vector) {
  Floats product(matrix.size() / vector.size());
  for (std::size_t row = 0; row < product.size(); ++row) {
    product[row] = std::inner_product(vector.begin(), vector.end(), &matrix[row * vector.size()], 0.0F);
  }
  return product;
}

std::span<const float> row_of(const Floats& rows, std::size_t row) {
  return std::span(rows).subspan(row * kHidden, kHidden);
}

// A gated MLP, whose weights follow from its id.
struct Expert {
  explicit Expert(unsigned id)
      : gate(random_floats(kInner * kHidden, 3 * id + 100, 0.06F)),
        up(random_floats(kInner * kHidden, 3 * id + 101, 0.06F)),
        down(random_floats(kHidden * kInner, 3 * id + 102, 0.09F)) {}

  [[nodiscard]] Floats operator()(std::span<const float> token) const {
    Floats inner = multiply(gate, token);
    const Floats scale = multiply(up, token);
    for (std::size_t i = 0; i < kInner; ++i) inner[i] = inner[i] / (1 + std::exp(-inner[i])) * scale[i];
    return multiply(down, inner);
  }

  Floats gate, up, down;
};

struct Choices {
  std::vector<int> experts;  // [tokens, kPicks]
  Floats weights;
};

// The best kPicks experts of each token, weighted by a softmax over their scores.
Choices route(const Floats& tokens) {
  const Floats router = random_floats(kExperts * kHidden, 99, 0.1F);
  Choices choices;
  for (std::size_t token = 0; token < tokens.size() / kHidden; ++token) {
    const Floats scores = multiply(router, row_of(tokens, token));
    std::vector<int> best(kExperts);
    std::iota(best.begin(), best.end(), 0);
    std::sort(best.begin(), best.end(), [&](int a, int b) { return scores[a] > scores[b]; });
    best.resize(kPicks);
    float total = 0;
    for (const int expert : best) total += std::exp(scores[expert]);
    for (const int expert : best) {
      choices.experts.push_back(expert);
      choices.weights.push_back(std::exp(scores[expert]) / total);
    }
  }
  return choices;
}

// The layer with every expert in this process.
Floats layer_in_one_process(const Floats& tokens) {
  std::vector<Expert> experts;
  experts.reserve(kExperts);
  for (int id = 0; id < kExperts; ++id) experts.emplace_back(id);
  const Choices choices = route(tokens);
  Floats out(tokens.size());
  for (std::size_t pick = 0; pick < choices.experts.size(); ++pick) {
    const std::size_t token = pick / kPicks;
    const Floats result = experts[choices.experts[pick]](row_of(tokens, token));
    for (std::size_t i = 0; i < kHidden; ++i) {
      out[token * kHidden + i] = std::fma(choices.weights[pick], result[i], out[token * kHidden + i]);
    }
  }
  return out;
}

// The same layer, with this rank holding only its own experts.
Floats layer_across_ranks(ferry::Group& group, ferry::harness::Machine& machine, const Floats& tokens) {
  const auto count = static_cast<std::int64_t>(tokens.size() / kHidden);
  const ferry::Launch launch{.stream = machine.stream()};
  const Choices choices = route(tokens);
  const ferry::Array x = machine.upload(tokens, Type::float32, count, kHidden);
  const ferry::Array picks = machine.upload(choices.experts, Type::int32, count, kPicks);
  const ferry::Array weights = machine.upload(choices.weights, Type::float32, count, kPicks);

  // One row a pick arrives, already grouped by expert.
  const ferry::Received received = group.dispatch(
      {.rows = x}, {.picks = picks, .experts = kExperts, .layout = ferry::Layout::expanded}, launch);

  Floats rows = machine.download<float>(received.rows);
  std::size_t row = 0;
  for (int local = 0; local < received.route.local_experts; ++local) {
    const Expert expert(group.rank() * kExperts / kRanks + local);
    for (const std::size_t end = row + received.host_expert_counts[local]; row < end; ++row) {
      const Floats result = expert(row_of(rows, row));
      std::copy(result.begin(), result.end(), &rows[row * kHidden]);
    }
  }
  const ferry::Array y = machine.upload(rows, Type::float32, received.route.rows, kHidden);

  // With the weights applied at the source, the sum is the one-process sum to the last bit.
  const ferry::Array out = machine.array(Type::float32, count, kHidden);
  group.combine({.rows = y}, received.route, {.out = out, .weights = weights}, launch);
  Floats result = machine.download<float>(out);
  group.check();
  return result;
}

}  // namespace

int main() try {
  namespace harness = ferry::harness;
  const ferry::Device device = harness::count_gpus() > 0 ? ferry::Device::cuda : ferry::Device::cpu;
  const bool equal =
      harness::launch(kRanks, harness::Ranks::processes, [&](const ferry::Membership& membership) {
        const auto machine = harness::Machine::open(device, membership.rank);
        ferry::Group group(membership, machine->options());
        const std::size_t count = std::size_t{40} * membership.rank;  // ranks may differ, and rank 0 has none
        const Floats tokens = random_floats(count * kHidden, membership.rank, 1);
        const bool same = layer_across_ranks(group, *machine, tokens) == layer_in_one_process(tokens);
        fmt::print("rank {} on {}: {} tokens {} the one-process layer\n", membership.rank, machine->name(),
                   count, same ? "equal, bit for bit," : "DIFFER from");
        return same;
      });
  return equal ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "moe-layer: %s\n", error.what());
  return 1;
}
