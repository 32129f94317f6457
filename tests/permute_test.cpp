// `Permuter`. tests/python has the shapes; this runs each kernel under the sanitizers, and without bulk
// copies.
#include <numeric>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<std::int32_t>;
using testing::ElementsAre;

// Every token picks expert 11 and one of 10 and 12, which is another rank's.
void there_and_back(Rank& r, int tokens, int hidden) {
  harness::Machine& machine = *r.machine;
  Stream stream = machine.stream();
  const Permuter permuter(r.options);
  Floats values(static_cast<std::size_t>(tokens) * hidden);
  std::iota(values.begin(), values.end(), 0.0F);
  Ids ids;
  for (int token = 0; token < tokens; ++token) ids.insert(ids.end(), {11, token % 2 == 0 ? 10 : 12});
  const int half = tokens / 2;
  const int second = (half + 7) / 8 * 8;
  const int rows = second + tokens;

  const Array x = machine.upload(values, Type::float32, tokens, hidden);
  const Array picks = machine.upload(ids, Type::int64, tokens, 2);
  const Array sizes = machine.upload(Ints{half, tokens}, Type::int32, 2, 1);
  const Array weights = machine.upload(Floats(ids.size(), 0.5F), Type::float32, tokens, 2);
  const Array grouped = machine.array(Type::float32, rows, hidden);
  const Array regrouped = machine.array(Type::float32, rows, hidden);
  const Array slabs = machine.array(Type::float32, std::int64_t{2} * tokens, hidden);
  const Array places = machine.array(Type::int32, tokens, 2);
  const Array ends = machine.array(Type::int32, 2, 1);
  const Array counts = machine.array(Type::int32, 2, 1);
  const Array out = machine.array(Type::float32, tokens, hidden);

  permuter.scatter({.from = {x},
                    .picks = picks,
                    .first_expert = 10,
                    .groups = {.bounds = sizes, .alignment = 8},
                    .to = {grouped},
                    .places = places,
                    .ends = ends},
                   stream);
  const Groups groups{.bounds = ends, .ends = true, .alignment = 8};
  permuter.to_slabs(
      {.from = {grouped}, .groups = groups, .slab_rows = tokens, .to = {slabs}, .counts = counts}, stream);
  permuter.from_slabs({.rows = slabs, .groups = groups, .slab_rows = tokens, .out = regrouped}, stream);
  permuter.gather({.rows = regrouped, .places = places, .weights = weights, .out = out, .factor = 2}, stream);

  EXPECT_THAT(machine.download<std::int32_t>(ends), ElementsAre(half, rows));
  EXPECT_THAT(machine.download<std::int32_t>(counts), ElementsAre(half, tokens));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= i / hidden % 2 == 0 ? 2 : 1;
  harness::expect_equal(machine.download<float>(out), values, "the sums");
  permuter.check();

  const auto overflow = [&] {
    permuter.to_slabs({.from = {regrouped},
                       .groups = groups,
                       .slab_rows = half,
                       .to = {View{slabs.data, Type::float32, tokens, hidden}},
                       .counts = counts},
                      stream);
    machine.synchronize();
    permuter.check();
  };
  const std::string text = fmt::format("expert 1 has {} rows, and a slab holds {}", tokens, half);
  EXPECT_THAT(overflow, testing::ThrowsMessage<InvalidArgument>(HasSubstr(text)));
  EXPECT_THAT(r.log(), HasSubstr(text));
}

TEST_P(Suite, PermutesGoThereAndBack) {
  run(1, [](Rank& r) {
    there_and_back(r, 6, 33);
    there_and_back(r, 300, 2052);
    r.options.force_vector_copies = true;
    there_and_back(r, 300, 2052);
  });
}

}  // namespace
}  // namespace ferry::test
