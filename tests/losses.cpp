#include "tests/losses.hpp"

#include <unistd.h>

namespace ferry::test {

Cast::Cast(int ranks, int spares)
    : ranks_(ranks),
      spares_(spares),
      name_(fmt::format("ferry-cast-{}-{}", ::getpid(), std::random_device()())),
      store_(std::filesystem::temp_directory_path() / name_) {}

Cast::~Cast() {
  std::error_code ignored;
  std::filesystem::remove_all(store_, ignored);
}

bool Cast::run(Device device, int killed, const std::function<void(Rank&)>& body) const {
  const auto be_rank = [&](const Membership& process) {
    // Killing one client of MPS can take the others with it.
    // NOLINTNEXTLINE(concurrency-mt-unsafe): one thread so far
    ::setenv("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent", 1);
    Membership membership = process.rank < ranks_
                                ? rendezvous("@" + name_, process.rank, ranks_, kDefaultTimeout, token_)
                                : process;
    membership.store = directory_store(store_);
    Rank rank(membership, device);
    body(rank);
    return !testing::Test::HasFailure();
  };
  return harness::launch(ranks_ + spares_, harness::Ranks::processes, be_rank, killed);
}

void Cast::replace(Rank& spare, int rank) const {
  spare.rank = rank;
  if (node_size() > 0) spare.move_to(rank / node_size());
  spare.membership = replacement(directory_store(store_), rank);
}

Group masking_group(Rank& r) {
  r.options.on_loss = OnLoss::mask;
  r.options.staging_bytes = kSmallestStaging;
  return r.group();
}

std::vector<int> masked_ranks(const Group& group) {
  std::vector<int> ranks;
  for (int rank = 0; const Member& member : group.members()) {
    if (member.masked) ranks.push_back(rank);
    ++rank;
  }
  return ranks;
}

void expel(Rank& r, Group& group, int rank) {
  r.barrier();
  if (r.rank < 2) group.mask(rank, r.machine->stream());
  wait_until([&] { return group.members()[rank].masked; });
  r.machine->synchronize();
  r.barrier();
}

void expect_flags(Rank& r, Group& group, const Trial& trial, const Route& route,
                  const std::vector<int>& lost) {
  const Scenario& scenario = trial.scenario();
  std::vector<char> expected(route.tokens);
  for (int token = 0; token < route.tokens; ++token) {
    for (int k = 0; k < scenario.picks; ++k) {
      if (std::ranges::count(lost, trial.model().owner(scenario.id(r.rank, token, k))) > 0)
        expected[token] = 1;
    }
  }
  const Array flags = r.machine->upload(std::vector<char>(route.tokens, 9), Type::byte, route.tokens, 1);
  group.flag_lost_tokens(route, flags, r.machine->stream());
  EXPECT_EQ(r.machine->download<char>(flags), expected);
}

}  // namespace ferry::test
