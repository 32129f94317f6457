// A program that knows Ferry only as an installed package.
#include <array>
#include <ferry/ferry.hpp>

int main() {
  using ferry::Type;
  ferry::Group group({});
  const std::array<float, 2> token{1.5F, -2};
  const std::array<int, 2> picks{3, 0};
  std::array<float, 2> out{};

  const ferry::Received received = group.dispatch(
      {.rows = {token.data(), Type::float32, 1, 2}},
      {.picks = {picks.data(), Type::int32, 1, 2}, .experts = 4, .layout = ferry::Layout::expanded});
  group.combine({.rows = received.rows}, received.route, {.out = {out.data(), Type::float32, 1, 2}});
  if (out != std::array<float, 2>{3, -4}) return 1;

  try {
    group.combine({.rows = received.rows}, received.route, {});
  } catch (const ferry::InvalidArgument&) {
    return 0;
  }
  return 2;
}
