#include "runtime/fabric.hpp"

namespace ferry::runtime {

Fabric::Fabric(const Membership& membership, const Roster& roster, backend::Backend& backend, Link link,
               std::chrono::milliseconds timeout)
    : roster_(roster), backend_(backend), rank_(membership.rank), link_(link), areas_(membership.ranks) {
  const i32 ranks = membership.ranks;
  struct Introduction {
    Contact contact;
    const Areas* areas;  // of use in the same process only
    i64 streaming_bytes;
  };
  const std::vector<Introduction> peers = gather(membership, [&] {
    courier_.emplace(rank_);
    make_window();
    return Introduction{courier_->contact(), &areas_[rank_],
                        backend.capacity(link, roster.sharing(), roster.spans_nodes()).streaming_bytes};
  });

  i32 most_neighbors = 1;
  for (i32 rank = 0; rank < ranks; ++rank) most_neighbors = std::max(most_neighbors, roster.neighbors(rank));
  i64 streaming = INT64_MAX;
  for (const Introduction& peer : peers) streaming = std::min(streaming, peer.streaming_bytes);
  lay_out(streaming / most_neighbors);

  together(membership, [&] {
    std::vector<Courier::Neighbor> neighbors;
    for (i32 rank = 0; rank < ranks; ++rank) {
      if (rank == rank_ || roster.is_remote(rank)) continue;
      // Threads share the mappings themselves, which also lets ThreadSanitizer follow the protocol.
      areas_[rank] = roster.in_this_process(rank) ? *peers[rank].areas : reserve(roster[rank].pool_bytes, {});
      if (!roster.in_this_process(rank)) neighbors.push_back({rank, peers[rank].contact});
    }
    courier_->start(neighbors, [this](i32 rank, Extent extent, const os::Descriptor& memory) {
      (extent.area == Area::window ? areas_[rank].window : areas_[rank].pool)
          ->adopt(extent.offset, extent.bytes, memory);
    });
  });

  together(membership, [&] {
    if (const auto obstacle =
            courier_->share({Area::window, 0, window_bytes_}, window_memory_, os::Clock::now() + timeout)) {
      throw SystemError("cannot share its window: " + *obstacle);
    }
  });
}

Fabric::Fabric(const Membership& membership, const Roster& roster, backend::Backend& backend, Link link,
               i64 streaming_bytes)
    : roster_(roster), backend_(backend), rank_(membership.rank), link_(link), areas_(membership.ranks) {
  courier_.emplace(rank_);
  make_window();
  lay_out(streaming_bytes);
  const Areas stand_in{reserve(0, {}).window, nullptr, true};
  stand_in.window->back(0, window_bytes_);
  for (Areas& areas : areas_) {
    if (!areas.window) areas = stand_in;
  }
}

void Fabric::lay_out(i64 streaming_bytes) {
  const Roster::Card& card = roster_[rank_];
  using Extra = core::WindowLayout::Extra;
  Extra extra = Extra::none;
  if (card.masks) {
    extra = Extra::roll;
  } else if (roster_.map_name() != 0) {
    extra = Extra::itineraries;
  }
  layout_ = {roster_.ranks(), static_cast<i64>(card.staging_bytes / card.lanes), streaming_bytes, extra,
             roster_.spans_nodes() && !card.masks};
  window_bytes_ =
      round_up<std::size_t>(layout_.window_bytes(roster_.neighbors(rank_), card.lanes), backend::kGranule);
}

Fabric::Areas Fabric::reserve(u64 pool_bytes, std::span<const i32> devices) const {
  // Rows in a slower link's memory would be slow for the experts too.
  const bool pooled = pool_bytes > 0 && link_ == backend_.links().front();
  return {backend_.reserve(link_, window_bytes_, devices),
          pooled ? backend_.reserve(link_, pool_bytes, devices) : nullptr};
}

void Fabric::make_window() {
  lay_out(0);
  areas_[rank_] = reserve(roster_[rank_].pool_bytes, roster_.sibling_devices());
  window_memory_ = areas_[rank_].window->back(0, window_bytes_);
  // The host's memory starts as zeros, and its pages may never be touched.
  if (link_ == Link::gpu_peer) backend_.zero(areas_[rank_].window->base(), window_bytes_);
}

void Fabric::replace_window(i32 rank, const os::Descriptor& memory) {
  Areas areas = reserve(0, {});
  areas.window->adopt(0, window_bytes_, memory);
  areas_[rank] = std::move(areas);
}

core::Addresses Fabric::addresses(i32 rank) const {
  const Areas& areas = areas_[rank];
  const i32 lanes = roster_[rank_].lanes;
  return {areas_[rank_].window->base() + layout_.boxes_of(roster_.place_of(rank), lanes),
          areas.window->base() + layout_.boxes_of(roster_.place_of(rank_), lanes), areas.window->base(),
          areas.pool ? areas.pool->base() : nullptr};
}

}  // namespace ferry::runtime
