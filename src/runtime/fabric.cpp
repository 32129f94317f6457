#include "runtime/fabric.hpp"

namespace ferry::runtime {

Fabric::Fabric(const Membership& membership, const Roster& roster, backend::Backend& backend, Link link,
               std::chrono::milliseconds timeout)
    : rank_(membership.rank), link_(link), areas_(membership.ranks) {
  const i32 ranks = membership.ranks;
  const Roster::Card& card = roster[rank_];
  const auto staging = static_cast<i64>(card.staging_bytes / card.lanes);
  window_bytes_ =
      round_up<std::size_t>(core::WindowLayout(ranks, staging, 0).bytes() * card.lanes, backend::kGranule);

  const auto reserve = [&](i32 rank, std::span<const i32> devices) {
    // Rows in a slower link's memory would be slow for the experts too.
    const bool pooled = roster[rank].pool_bytes > 0 && link == backend.links().front();
    return Areas{backend.reserve(link, window_bytes_, devices),
                 pooled ? backend.reserve(link, roster[rank].pool_bytes, devices) : nullptr};
  };

  struct Introduction {
    Courier::Contact contact;
    const Areas* areas;  // of use in the same process only
    i64 streaming_bytes;
  };
  os::Descriptor window;
  const std::vector<Introduction> peers = gather(membership, [&] {
    courier_.emplace(rank_);
    areas_[rank_] = reserve(rank_, roster.sibling_devices());
    window = areas_[rank_].window->back(0, window_bytes_);
    // The flags must start at zero. Rings are left alone: their pages may never be touched.
    const core::WindowLayout layout(ranks, staging, 0);
    for (i32 lane = 0; lane < card.lanes; ++lane) {
      byte* const part = areas_[rank_].window->base() + lane * layout.bytes();
      if (link == Link::gpu_peer) backend.zero(part, layout.ring(part, 0) - part);
    }
    return Introduction{courier_->contact(), &areas_[rank_],
                        backend.capacity(link, roster.sharing()).streaming_bytes};
  });

  i64 streaming = INT64_MAX;
  for (const Introduction& peer : peers) streaming = std::min(streaming, peer.streaming_bytes);
  layout_ = core::WindowLayout(ranks, staging, streaming / ranks);

  together(membership, [&] {
    std::vector<Courier::Neighbor> neighbors;
    for (i32 rank = 0; rank < ranks; ++rank) {
      if (rank == rank_) continue;
      // Threads share the mappings themselves, which also lets ThreadSanitizer follow the protocol.
      areas_[rank] = roster.in_this_process(rank) ? *peers[rank].areas : reserve(rank, {});
      if (!roster.in_this_process(rank)) neighbors.push_back({rank, peers[rank].contact});
    }
    courier_->start(neighbors, [this](i32 rank, Extent extent, const os::Descriptor& memory) {
      (extent.area == Area::window ? areas_[rank].window : areas_[rank].pool)
          ->adopt(extent.offset, extent.bytes, memory);
    });
  });

  together(membership, [&] {
    if (const auto obstacle =
            courier_->share({Area::window, 0, window_bytes_}, window, os::Clock::now() + timeout)) {
      throw SystemError("cannot share its window: " + *obstacle);
    }
  });
}

core::Addresses Fabric::addresses(i32 rank) const {
  const Areas& areas = areas_[rank];
  return {areas.window->base(), areas.pool ? areas.pool->base() : nullptr};
}

}  // namespace ferry::runtime
