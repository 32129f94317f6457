// The built-in ways to meet: a star of sockets around rank 0, or a table shared by threads.
#include "ferry/rendezvous.hpp"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <numeric>

#include "core/portable.hpp"
#include "os/socket.hpp"
#include "runtime/environment.hpp"

namespace ferry {
namespace {

using std::chrono::milliseconds;

void check_rank(int rank, int ranks) {
  if (ranks < 1 || rank < 0 || rank >= ranks) {
    throw InvalidArgument(fmt::format("ferry: rendezvous: there is no rank {} among {}", rank, ranks));
  }
}

[[noreturn]] void throw_missing(int rank, int missing, bool gone, milliseconds timeout) {
  const std::string prefix = fmt::format("ferry: rank {}: rendezvous failed: rank {}", rank, missing);
  if (gone)
    throw SystemError(prefix + " has left, or was started with another token or number of ranks", missing);
  throw Timeout(
      fmt::format("{} did not arrive within {:g} s", prefix, static_cast<double>(timeout.count()) / 1e3),
      missing);
}

template <class T>
std::span<byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

class Token {
 public:
  Token() = default;
  explicit Token(std::string_view given) {
    constexpr std::size_t kShortest = 16;
    const std::string text = runtime::token_of(given);
    if (text.size() < kShortest || text.size() > letters_.size()) {
      throw InvalidArgument(fmt::format(
          "ferry: rendezvous: the token has {} characters; give all ranks the same {} to {}, as in "
          "FERRY_TOKEN=$(openssl rand -hex 16)",
          text.size(), kShortest, letters_.size()));
    }
    text.copy(letters_.data(), letters_.size());
  }

  // In a time that does not tell where they differ.
  [[nodiscard]] bool matches(const Token& other) const {
    return std::inner_product(letters_.begin(), letters_.end(), other.letters_.begin(), 0, std::bit_or(),
                              std::bit_xor()) == 0;
  }

 private:
  std::array<char, 128> letters_{};
};

class Star {
 public:
  Star(std::string_view text, int rank, int ranks, milliseconds timeout, const Token& token)
      : rank_(rank), ranks_(ranks), timeout_(timeout), token_(token), sockets_(rank == 0 ? ranks : 1) {
    const os::Address address = os::Address::parse(text);
    if (rank == 0) {
      admit(os::listen_at(address));
    } else {
      sockets_[0] = os::connect_to(address, os::Clock::now() + timeout);
      if (!sockets_[0]) throw_missing(rank, 0, false, timeout);
      Greeting greeting{kMagic, rank, ranks, token};
      ask(bytes_of(greeting), {});
    }
  }

  void all_gather(std::span<const byte> mine, std::span<byte> all) {
    if (rank_ != 0) return ask(mine, all);
    const os::Deadline deadline = os::Clock::now() + timeout_;
    std::copy(mine.begin(), mine.end(), all.begin());
    Verdict verdict;
    for (int rank = 1; rank < ranks_ && verdict.missing < 0; ++rank) {
      const os::Transfer transfer =
          os::receive_all(sockets_[rank], all.subspan(rank * mine.size(), mine.size()), deadline);
      if (transfer != os::Transfer::done) verdict = {rank, transfer == os::Transfer::closed ? 1 : 0};
    }
    answer(verdict, all);
  }

 private:
  static constexpr u64 kMagic = 0x0200'0079'7272'6566;  // "ferry", and the version of this exchange

  struct Greeting {
    u64 magic;
    i32 rank;
    i32 ranks;
    Token token;
  };
  // Rank 0 tells the others whom it missed, so that they all name the same rank.
  struct Verdict {
    i32 missing = -1;
    i32 gone = 0;
  };

  // A connection that stays silent, or is not a rank of this group, holds no one up.
  void admit(os::Descriptor listener) {
    const os::Deadline deadline = os::Clock::now() + timeout_;
    std::vector<os::Descriptor> strangers;
    const auto absent = [&] {
      return std::find_if(sockets_.begin() + 1, sockets_.end(), std::logical_not());
    };
    while (absent() != sockets_.end() && os::Clock::now() < deadline) {
      std::vector<pollfd> entries;
      entries.reserve(strangers.size() + 1);
      for (const os::Descriptor& stranger : strangers) entries.push_back({stranger.get(), POLLIN, 0});
      entries.push_back({listener.get(), POLLIN, 0});
      ::poll(entries.data(), entries.size(), os::poll_timeout(deadline));
      for (std::size_t i = 0; i < strangers.size(); ++i) {
        if (entries[i].revents != 0) greet(std::move(strangers[i]));
      }
      std::erase_if(strangers, std::logical_not());
      if (os::Descriptor stranger = os::accept_from(listener)) strangers.push_back(std::move(stranger));
    }
    // Closed before anyone is answered, so that the same address can serve the next rendezvous.
    listener = {};
    answer(absent() == sockets_.end() ? Verdict{} : Verdict{static_cast<i32>(absent() - sockets_.begin()), 0},
           {});
  }

  void greet(os::Descriptor socket) {
    Greeting greeting{};
    if (os::receive_all(socket, bytes_of(greeting), os::Clock::now() + milliseconds(500)) ==
            os::Transfer::done &&
        greeting.magic == kMagic && token_.matches(greeting.token) && greeting.ranks == ranks_ &&
        greeting.rank > 0 && greeting.rank < ranks_ && !sockets_[greeting.rank]) {
      sockets_[greeting.rank] = std::move(socket);
    }
  }

  void answer(Verdict verdict, std::span<const byte> all) {
    const os::Deadline deadline = os::Clock::now() + timeout_;
    for (const os::Descriptor& socket : sockets_) {
      // A rank that is gone by now is missed in the next round.
      if (socket && os::send_all(socket, bytes_of(verdict), deadline) == os::Transfer::done &&
          verdict.missing < 0) {
        os::send_all(socket, all, deadline);
      }
    }
    if (verdict.missing >= 0) throw_missing(rank_, verdict.missing, verdict.gone != 0, timeout_);
  }

  void ask(std::span<const byte> mine, std::span<byte> all) {
    // Rank 0 may start a whole timeout later than this rank, and then wait as long again for another.
    const os::Deadline deadline = os::Clock::now() + 2 * timeout_;
    os::send_all(sockets_[0], mine, deadline);  // if this fails, a verdict may still say why
    Verdict verdict;
    os::Transfer transfer = os::receive_all(sockets_[0], bytes_of(verdict), deadline);
    if (transfer == os::Transfer::done && verdict.missing < 0)
      transfer = os::receive_all(sockets_[0], all, deadline);
    if (transfer != os::Transfer::done) verdict = {0, transfer == os::Transfer::closed ? 1 : 0};
    if (verdict.missing >= 0) throw_missing(rank_, verdict.missing, verdict.gone != 0, timeout_);
  }

  int rank_;
  int ranks_;
  milliseconds timeout_;
  Token token_;
  std::vector<os::Descriptor> sockets_;  // on rank 0 by rank, and elsewhere the one to rank 0
};

class Table {
 public:
  Table(int ranks, milliseconds timeout) : timeout_(timeout), parts_(ranks), rounds_(ranks) {}

  void all_gather(int rank, std::span<const byte> mine, std::span<byte> all) {
    std::unique_lock lock(mutex_);
    const u64 round = ++rounds_[rank];
    // No rank gets two rounds ahead, so two places each are enough.
    parts_[rank].at(round % 2).assign(mine.begin(), mine.end());
    const auto behind = [&] {
      return std::find_if(rounds_.begin(), rounds_.end(), [&](u64 r) { return r < round; });
    };
    if (behind() == rounds_.end()) arrived_.notify_all();
    if (!arrived_.wait_for(lock, timeout_, [&] { return behind() == rounds_.end(); })) {
      throw_missing(rank, static_cast<int>(behind() - rounds_.begin()), false, timeout_);
    }
    auto next = all.begin();
    for (const auto& part : parts_) {
      if (part.at(round % 2).size() != mine.size())
        throw InvalidArgument("ferry: ranks gather different sizes");
      next = std::copy_n(part.at(round % 2).begin(), mine.size(), next);
    }
  }

 private:
  milliseconds timeout_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<std::array<std::vector<byte>, 2>> parts_;
  std::vector<u64> rounds_;
};

}  // namespace

Membership rendezvous(std::string_view address, int rank, int ranks, milliseconds timeout,
                      std::string_view token) {
  check_rank(rank, ranks);
  const auto star = std::make_shared<Star>(address, rank, ranks, timeout, Token(token));
  return {rank, ranks,
          [star](std::span<const byte> mine, std::span<byte> all) { star->all_gather(mine, all); }};
}

std::vector<Membership> thread_rendezvous(int ranks, milliseconds timeout) {
  check_rank(0, ranks);
  const auto table = std::make_shared<Table>(ranks, timeout);
  std::vector<Membership> memberships;
  memberships.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    memberships.push_back({rank, ranks, [table, rank](std::span<const byte> mine, std::span<byte> all) {
                             table->all_gather(rank, mine, all);
                           }});
  }
  return memberships;
}

}  // namespace ferry
