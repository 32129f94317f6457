#include "runtime/network.hpp"

#include <algorithm>

#include "cpu/idler.hpp"
#include "net/shuffle.hpp"
#include "runtime/environment.hpp"
#include "runtime/routes.hpp"

namespace ferry {

std::vector<NetworkCard> network_cards() {
  std::vector<NetworkCard> all;
  for (const net::Card& card : net::cards())
    all.push_back({card.provider, card.interface, card.pci, card.info_for_gpus != nullptr});
  return all;
}

namespace runtime {
namespace {

constexpr u64 kPage = 4096;

// Row numbers are sums of these counts, so none may be negative and no sum may wrap.
void check_letter(core::Letter& letter, i32 ranks) {
  const core::Header& header = letter.header;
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
  const core::Counts counts = letter.counts(ranks);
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
                byte* const box = boxes + flag / box_bytes * box_bytes;
                if (is(flag, Milestone::headed))
                  check_letter(layout.notice(box, core::Heading{value}.sequence()).letter, ranks);
                const core::Verdict verdict{is(flag, Milestone::halted) ? value : 0};
                if (verdict && (verdict.culprit() < 0 || verdict.culprit() >= ranks))
                  throw SystemError(fmt::format("a verdict on rank {}", verdict.culprit()));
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

Network::Network(i32 rank, const Roster& roster, backend::Backend& backend, const core::WindowLayout& layout,
                 byte* window, const GroupOptions& options)
    : rank_(rank), roster_(roster), backend_(backend) {
  const bool on_cpu = options.device == Device::cpu;
  const bool wanted = gpu_direct_of(options.gpu_direct);
  try {
    const std::shared_ptr<void> on_device = backend.make_current();
    const net::Card card =
        net::choose(net::cards(), {options.provider, options.interface, backend.pci_address(),
                                   roster.on_one_machine(), roster.place_of(rank_)});
    card_ = {card.provider, card.interface, card.pci};
    make_berths(layout.box_bytes() * options.lanes);
    // A card may keep the key of a GPU's memory valid, so a rank that has been replaced could still write
    // there.
    const bool gpu_direct = options.on_loss != OnLoss::mask &&
                            (options.force_gpu_direct || (!on_cpu && wanted && card.info_for_gpus));
    std::unique_ptr<net::Wire> wire = gpu_direct ? open_with_gpu_direct(card, options) : nullptr;
    if (!wire) wire = open(card, options);
    introduction_ = {wire->address(), Text<32>(card.info->fabric_attr->prov_name)};
    if (options.force_reordering) wire = std::make_unique<net::Shuffle>(std::move(wire), rank_);
    std::function<void()> wake;
    if (on_cpu) wake = [window] { cpu::Idler::wake(window); };
    proxy_.emplace(rank_, std::move(wire), remotes_, porch(), hooks_of(layout, roster.ranks()), queue(),
                   std::move(wake));
  } catch (const SystemError& error) {
    throw SystemError(fmt::format("on {}, {}", roster.node_name(rank_), error.what()));
  }
}

void Network::check_providers(std::span<const Introduction> peers) const {
  const auto differs = [&](const Introduction& peer) {
    return peer.provider.view() != peers[0].provider.view();
  };
  const auto odd = std::ranges::find_if(peers, differs);
  if (odd == peers.end() && !differs(introduction_)) return;
  const i32 rank = odd == peers.end() ? rank_ : static_cast<i32>(odd - peers.begin());
  throw SystemError(
      fmt::format("ferry: rank {}: set-up failed: rank {} on {} has provider {}, and rank 0 has {}; set "
                  "FERRY_PROVIDER to one that all have",
                  rank_, rank, roster_.node_name(rank),
                  (odd == peers.end() ? introduction_ : *odd).provider.view(), peers[0].provider.view()),
      rank);
}

void Network::start(std::span<const Introduction> peers) {
  std::vector<net::Address> addresses(peers.size());
  std::ranges::transform(peers, addresses.begin(), &Introduction::address);
  proxy_->start(addresses, [this] { return backend_.make_current(); });
}

void Network::await_contact(std::chrono::milliseconds patience) {
  const i32 silent = proxy_->await_contact(net::Clock::now() + patience);
  if (silent < 0) return;
  throw SystemError(fmt::format(
      "on {}, it hears nothing from rank {} on {} through {} of provider {}; see FERRY_INTERFACE, and the "
      "firewall",
      roster_.node_name(rank_), silent, roster_.node_name(silent), card_.interface, card_.provider));
}

std::span<net::Greeting> Network::porch() const {
  return {reinterpret_cast<net::Greeting*>(&queue() + 1), static_cast<std::size_t>(roster_.ranks())};
}

// The memory holds the queue, the porch, the inbound berths and the outbound.
void Network::make_berths(u64 box_bytes) {
  const u64 berth_bytes = net::Berth::bytes(box_bytes);
  const u64 half = round_up((roster_.ranks() - roster_.neighbors(rank_)) * berth_bytes, kPage);
  const u64 start = round_up<u64>(sizeof(core::ParcelQueue) + roster_.ranks() * sizeof(net::Greeting), kPage);
  bytes_ = round_up(start + 2 * half, backend::kGranule);
  memory_ = backend_.reserve_on_host(bytes_);
  memory_->back(0, bytes_);

  byte* const inbound = memory_->base() + start;
  for (i32 rank = 0; rank < roster_.ranks(); ++rank) {
    if (!roster_.is_remote(rank)) continue;
    byte* const in = inbound + remotes_.size() * berth_bytes;
    remotes_.push_back({rank, {in, in + half, box_bytes}});
  }
  berths_ = {inbound, 2 * half};
}

std::unique_ptr<net::Endpoint> Network::open(const net::Card& card, const GroupOptions& options) const {
  using Waiting = net::Endpoint::Waiting;
  return std::make_unique<net::Endpoint>(
      card, options.device == Device::cpu ? Waiting::sleeps : Waiting::polls, roster_.ranks(),
      remotes_.size(), std::as_writable_bytes(porch()), berths_.subspan(berths_.size() / 2));
}

// Only the rings move. The proxy itself reads and writes flags, headers and manifests.
std::unique_ptr<net::Endpoint> Network::open_with_gpu_direct(net::Card card,
                                                             const GroupOptions& options) try {
  const std::size_t bytes = round_up(berths_.size(), backend::kGranule);
  std::shared_ptr<byte> rings;
  std::optional<int> gpu;
  if (options.force_gpu_direct) {
    const std::shared_ptr<backend::Region> region = backend_.reserve_on_host(bytes);
    region->back(0, bytes);
    rings = {region, region->base()};
  } else {
    rings = backend_.allocate_for_card(bytes);
    gpu = options.cuda_device;
    card.info = card.info_for_gpus;
  }
  std::unique_ptr<net::Endpoint> endpoint = open(card, options);
  endpoint->take_rings({rings.get(), berths_.size()}, gpu);

  rings_ = rings;
  const i64 shift =
      reinterpret_cast<std::intptr_t>(rings.get()) - reinterpret_cast<std::intptr_t>(berths_.data());
  for (net::Proxy::Remote& remote : remotes_) remote.berth.ring_shift = shift;
  bytes_ += bytes;
  card_.gpu_direct = true;
  return endpoint;
} catch (const SystemError& error) {
  if (!options.allow_slower_link) throw;
  options.log(
      fmt::format("ferry: rank {}: rows for other nodes go through host memory ({})", rank_, error.what()));
  return nullptr;
}

void Network::flush(std::chrono::milliseconds patience) {
  if (const i32 rank = proxy_->flush(patience); rank >= 0)
    throw SystemError(fmt::format("it cannot reach rank {}: {}", rank, proxy_->vitals(rank).health().detail));
}

core::Addresses Network::addresses(i32 rank) const {
  const net::Berth& berth = std::ranges::lower_bound(remotes_, rank, {}, &net::Proxy::Remote::rank)->berth;
  return {.in = berth.in, .out = berth.out};
}

}  // namespace runtime
}  // namespace ferry
