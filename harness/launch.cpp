#include "harness/launch.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <random>
#include <system_error>
#include <thread>

#include "ferry/group.hpp"

namespace ferry::harness {
namespace {

// The child exits with what `body` returns, and dies with its parent.
pid_t start(const std::function<int()>& body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a rank");
  if (child > 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::exit(body());  // NOLINT(concurrency-mt-unsafe): its other threads have ended
}

// The child's exit code, or -1 if it ended in another way than expected.
int finish(pid_t child, bool killed = false) {
  int status = 0;
  while (::waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFEXITED(status)) return killed ? -1 : WEXITSTATUS(status);
  if (killed && WTERMSIG(status) == SIGKILL) return 0;
  fmt::print(stderr, "process {} was ended by signal {}\n", child, WTERMSIG(status));
  return -1;
}

bool succeeds(int rank, const std::function<bool()>& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    fmt::print(stderr, "rank {} failed: {}\n", rank, error.what());
    return false;
  }
}

int run_threads(int ranks, const std::function<bool(const Membership&)>& body) {
  // With fewer hardware queues than streams, a rank's kernel can be queued behind one that waits for it.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread so far
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  std::atomic<bool> ok = true;
  std::vector<std::thread> threads;
  for (const Membership& membership : thread_rendezvous(ranks)) {
    threads.emplace_back([&, membership] {
      if (!succeeds(membership.rank, [&] { return body(membership); })) ok = false;
    });
  }
  for (std::thread& thread : threads) thread.join();
  return ok ? 0 : 1;
}

}  // namespace

std::string random_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

std::string node_of(int rank, int ranks_a_node) { return fmt::format("node-{}", rank / ranks_a_node); }

bool launch(int ranks, Ranks kind, const std::function<bool(const Membership&)>& body, int killed) {
  if (kind == Ranks::threads) {
    const auto run = [&] { return run_threads(ranks, body); };
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no rank is running
    return (std::getenv("FERRY_TEST_NO_FORK") != nullptr ? run() : finish(start(run))) == 0;
  }

  const std::string address = fmt::format("@ferry-launch-{}-{}", ::getpid(), std::random_device()());
  const std::string token = random_token();
  std::vector<pid_t> children;
  children.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    children.push_back(start([&] {
      return succeeds(rank, [&] { return body(rendezvous(address, rank, ranks, kDefaultTimeout, token)); })
                 ? 0
                 : 1;
    }));
  }
  bool ok = true;
  for (int rank = 0; rank < ranks; ++rank) ok &= finish(children[rank], rank == killed) == 0;
  return ok;
}

int count_gpus() {
  static const int count = std::max(0, finish(start(cuda_devices)));
  return count;
}

}  // namespace ferry::harness
