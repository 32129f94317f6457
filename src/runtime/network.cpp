#include "runtime/network.hpp"

#include <algorithm>

#include "cpu/idler.hpp"
#include "net/endpoint.hpp"
#include "net/shuffle.hpp"
#include "runtime/routes.hpp"

namespace ferry {

std::vector<NetworkCard> network_cards() {
  std::vector<NetworkCard> all;
  for (const net::Card& card : net::cards()) all.push_back({card.provider, card.interface, card.pci});
  return all;
}

namespace runtime {
namespace {

constexpr u64 kPage = 4096;

// Row numbers are sums of these counts, so none may be negative and no sum may wrap.
void check_notice(const core::WindowLayout& layout, byte* box, i32 ranks) {
  const core::Header& header = core::WindowLayout::notice(box).header;
  const core::Shape& shape = header.shape;
  if (header.crossings < 0 || header.crossings > std::max(header.tokens, 0))
    throw SystemError(
        fmt::format("a header of {} tokens, of which {} cross", header.tokens, header.crossings));
  const bool counted = header.status == core::Status::ok && shape.operation <= core::Operation::redispatch;
  if (!counted && header.status != core::Status::bad_id) return;
  if (shape.picks < 1 || shape.picks > kMaxPicks || shape.experts < 1 || shape.experts > kMaxExperts ||
      header.tokens < 0 || header.tokens > kMaxGroupPicks / ranks / shape.picks) {
    throw SystemError(fmt::format("a header of {} tokens, {} picks and {} experts", header.tokens,
                                  shape.picks, shape.experts));
  }
  if (!counted) return;
  const core::Counts counts = layout.counts(box);
  const auto fit = [&](const i32* first, i32 size, i64 each, i64 in_all) {
    for (const i32 count : std::span(first, size)) {
      in_all -= count;
      if (count < 0 || count > each || in_all < 0)
        throw SystemError(fmt::format("counts that {} tokens cannot make", header.tokens));
    }
  };
  const i64 picks = i64{header.tokens} * shape.picks;
  fit(&counts.tokens_to(0), ranks, header.tokens, picks);
  fit(&counts.picks_to(0), ranks, picks, picks);
  fit(&counts.picks_of(0), shape.experts, picks, picks);
}

// What the proxy, which knows nothing of the protocol, is to do about some of its flags.
net::Channel::Hooks hooks_of(const core::WindowLayout& layout, i32 ranks) {
  using core::Milestone;
  const auto box_bytes = static_cast<u64>(layout.box_bytes());
  const auto is = [box_bytes](u64 flag, Milestone which) {
    return flag % box_bytes == static_cast<u64>(which) * sizeof(u64);
  };
  return {.inspect =
              [=](byte* boxes, u64 flag, u64 value) {
                if (is(flag, Milestone::headed))
                  check_notice(layout, boxes + flag / box_bytes * box_bytes, ranks);
                if (is(flag, Milestone::halted) && value > static_cast<u64>(ranks))
                  throw SystemError(fmt::format("a verdict on rank {}", value - 1));
              },
          .confirmed =
              [=](byte* boxes, u64 flag, u64 value) {
                if (!is(flag, Milestone::finished)) return;
                core::store_release(
                    core::WindowLayout::milestone(boxes + flag / box_bytes * box_bytes, Milestone::delivered),
                    value);
              }};
}

}  // namespace

Network::Network(const Membership& membership, const Roster& roster, backend::Backend& backend,
                 const core::WindowLayout& layout, byte* window, const GroupOptions& options)
    : rank_(membership.rank) {
  struct Introduction {
    net::Address address;
    Text<32> provider;
  };
  using Waiting = net::Endpoint::Waiting;
  const Waiting waiting = options.device == Device::cpu ? Waiting::sleeps : Waiting::polls;
  std::unique_ptr<net::Endpoint> endpoint;
  const std::vector<Introduction> peers = gather(membership, [&] {
    try {
      const net::Card card =
          net::choose(net::cards(), {options.provider, options.interface, backend.pci_address(),
                                     roster.on_one_machine(), roster.place_of(rank_)});
      card_ = {card.provider, card.interface, card.pci};
      const std::span<byte> inbound = make_berths(roster, backend, layout.box_bytes() * options.lanes);
      endpoint = std::make_unique<net::Endpoint>(card, waiting, membership.ranks, remotes_.size(), inbound,
                                                 std::span(inbound.data() + inbound.size(), inbound.size()));
      return Introduction{endpoint->address(), Text<32>(card.info->fabric_attr->prov_name)};
    } catch (const SystemError& error) {
      throw SystemError(fmt::format("on {}, {}", roster.node_name(rank_), error.what()));
    }
  });

  const auto differs = [&](const Introduction& peer) {
    return peer.provider.view() != peers[0].provider.view();
  };
  if (const auto odd = std::ranges::find_if(peers, differs); odd != peers.end()) {
    const auto rank = static_cast<i32>(odd - peers.begin());
    throw SystemError(
        fmt::format("ferry: rank {}: set-up failed: rank {} on {} has provider {}, and rank 0 has {}; set "
                    "FERRY_PROVIDER to one that all have",
                    rank_, rank, roster.node_name(rank), odd->provider.view(), peers[0].provider.view()),
        rank);
  }

  together(membership, [&] {
    for (const net::Proxy::Remote& remote : remotes_)
      endpoint->connect(remote.rank, peers[remote.rank].address);
  });
  together(membership, [&] {
    std::unique_ptr<net::Wire> wire = std::move(endpoint);
    if (options.force_reordering) wire = std::make_unique<net::Shuffle>(std::move(wire), rank_);
    std::function<void()> wake;
    if (options.device == Device::cpu) wake = [window] { cpu::Idler::wake(window); };
    proxy_.emplace(rank_, std::move(wire), remotes_, hooks_of(layout, membership.ranks), queue(),
                   std::move(wake));

    const auto patience = std::max<std::chrono::milliseconds>(options.timeout, std::chrono::seconds(5));
    if (const i32 silent = proxy_->await_contact(net::Clock::now() + patience); silent >= 0) {
      throw SystemError(fmt::format(
          "on {}, it hears nothing from rank {} on {} through {} of provider {}; see "
          "FERRY_INTERFACE, and the firewall",
          roster.node_name(rank_), silent, roster.node_name(silent), card_.interface, card_.provider));
    }
  });
}

std::span<byte> Network::make_berths(const Roster& roster, backend::Backend& backend, u64 box_bytes) {
  const u64 berth_bytes = net::Berth::bytes(box_bytes);
  const u64 half = round_up((roster.ranks() - roster.neighbors(rank_)) * berth_bytes, kPage);
  const u64 start = round_up<u64>(sizeof(core::ParcelQueue), kPage);
  bytes_ = round_up(start + 2 * half, backend::kGranule);
  memory_ = backend.reserve_on_host(bytes_);
  memory_->back(0, bytes_);

  byte* const inbound = memory_->base() + start;
  for (i32 rank = 0; rank < roster.ranks(); ++rank) {
    if (roster.same_node(rank, rank_)) continue;
    byte* const in = inbound + remotes_.size() * berth_bytes;
    const u64 strangers_before_me = rank_ - roster.neighbors(rank, rank_);
    remotes_.push_back({rank, {in, in + half, box_bytes, strangers_before_me * berth_bytes}});
  }
  return {inbound, half};
}

void Network::flush(std::chrono::milliseconds patience) {
  if (const i32 rank = proxy_->flush(patience); rank >= 0)
    throw SystemError(fmt::format("it cannot reach rank {}: {}", rank, proxy_->health(rank).detail));
}

core::Addresses Network::addresses(i32 rank) const {
  const net::Berth& berth = std::ranges::lower_bound(remotes_, rank, {}, &net::Proxy::Remote::rank)->berth;
  return {.in = berth.in, .out = berth.out};
}

}  // namespace runtime
}  // namespace ferry
