#include "core/queues.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "cpu/crew.hpp"
#include "harness/numbers.hpp"

namespace ferry::core {
namespace {

using Positions = std::vector<std::vector<u32>>;  // by peer

// What the first `working` agents serve, one after another, if a third of their attempts find no message.
Positions served(const std::vector<i32>& tokens, i32 pieces, i32 agents, i32 working) {
  Call call{};
  const i32 ranks = call.lane.ranks = static_cast<i32>(tokens.size());
  cpu::Crew crew(0, 1, Tables::bytes(ranks, 0, 0));
  const Frame frame{{crew.tables(), ranks, 0}, {call.lane, {}, 0}, true, false};
  for (const i32 rank : below(ranks)) frame.peers[rank].queue.tokens = tokens[rank];
  deal_streams(crew, frame, agents, pieces);

  Positions positions(ranks);
  i32 attempt = 0;
  for (const i32 index : below(working)) {
    cpu::Backlog backlog;
    cpu::Agent agent(call, agents, backlog);
    for (QueueWalk<cpu::Agent> walk(agent, frame, {index, agents}, pieces); !walk.done();) {
      walk.step([&] {
        if (harness::hash({attempt++}) % 3 == 0) return false;
        positions[walk.rank()].push_back(walk.position());
        return true;
      });
    }
  }
  return positions;
}

Positions in_order(const std::vector<i32>& tokens, i32 pieces) {
  Positions positions;
  for (const i32 count : tokens) {
    std::vector<u32>& queue = positions.emplace_back(count * pieces);
    std::iota(queue.begin(), queue.end(), 0);
  }
  return positions;
}

// Of 1 to 9 peers, half of them empty.
std::vector<i32> draw_queues(i32 seed) {
  std::vector<i32> tokens(1 + seed % 9);
  for (const i32 rank : below(static_cast<i32>(tokens.size())))
    tokens[rank] = std::max(0, static_cast<i32>(harness::hash({seed, rank}) % 40) - 20);
  return tokens;
}

TEST(QueueWalk, AgentsServeEachItemOnce) {
  for (const i32 seed : below(90)) {
    for (const i32 agents : {2, 3, 7, 40}) {
      const std::vector<i32> tokens = draw_queues(seed);
      const i32 pieces = 1 + seed % 2;
      Positions positions = served(tokens, pieces, agents, agents);
      for (std::vector<u32>& queue : positions) std::ranges::sort(queue);
      ASSERT_EQ(positions, in_order(tokens, pieces)) << "seed " << seed << ", agents " << agents;
    }
  }
}

TEST(QueueWalk, AgentsShareALongQueue) {
  for (const i32 agents : {2, 3, 40}) EXPECT_EQ(served({0, 240}, 1, agents, 1)[1].size(), 240U / agents);
}

TEST(QueueWalk, AnOnlyThreadServesEachQueueInOrder) {
  for (const i32 seed : below(90)) {
    const std::vector<i32> tokens = draw_queues(seed);
    const i32 pieces = 1 + seed % 2;
    ASSERT_EQ(served(tokens, pieces, 1, 1), in_order(tokens, pieces)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace ferry::core
