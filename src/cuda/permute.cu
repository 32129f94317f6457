// The permutes: a kernel that numbers picks, one that moves rows, and one that does both.
#include "core/permute.hpp"
#include "core/places.hpp"
#include "cuda/porter.cuh"
#include "cuda/threads.cuh"

namespace ferry::gpu {
namespace {

// The crew of a `Placer`.
struct Block : Threads<kPlacerThreads> {
  __device__ static void scan(i32* values, i32 count) {
    constexpr i32 kWarps = kPlacerThreads / kWarp;
    __shared__ u32 totals[kWarps];
    const i32 warp = thread() / kWarp;
    sync();
    u32 carried = 0;
    for (const i32 base : core::Indices(0, count, kPlacerThreads)) {
      const i32 i = base + thread();
      const u32 value = i < count ? values[i] : 0;
      u32 before = Warp::total_below(value);
      if (lane_id() == kWarp - 1) totals[warp] = before + value;
      sync();
      const u32 total = lane_id() < kWarps ? totals[lane_id()] : 0;
      before += carried + Warp::total(lane_id() < warp ? total : 0);
      carried += Warp::total(total);
      if (i < count) values[i] = static_cast<i32>(before);
      sync();
    }
  }
};

// It leaves most of an SM to the next kernel, which starts to read meanwhile.
template <class Call>
__global__ void __launch_bounds__(kPlacerThreads, 3) number(const __grid_constant__ Call call) {
  Block::release_next_launch();
  Block crew;
  core::run(crew, call);
}

// A batch so small that a second launch would cost more than its bytes. A block numbers the picks of its own
// tokens while their rows are on the way.
__global__ void __launch_bounds__(kPlacerThreads, 1)
    scatter_at_once(const __grid_constant__ core::ScatterCall call,
                    const __grid_constant__ Geometry geometry) {
  Block crew;
  Porter<Vectors> porter(nullptr);
  const u32 pieces = ceil_div<u32>(call.row_bytes, kPieceBytes);
  const u32 warp = threadIdx.x / kWarp;
  const auto mine = static_cast<i32>(warp / pieces);
  const i32 token = Block::block() * geometry.block_tokens + mine;
  const bool busy = mine < geometry.block_tokens && token < call.items;
  core::Format::Span bytes{call.row_bytes, 0};
  if (busy) bytes = core::Format::cut(static_cast<i32>(warp % pieces), kPieceBytes, call.row_bytes);

  const i32 picks = call.place.picks.picks;
  auto* const rows = reinterpret_cast<i32*>(Block::tables() + geometry.table_bytes);
  core::Placer<Block> placer(crew, call.place, geometry.block_tokens * picks, rows);
  placer.look_ahead();
  const auto piece = core::take_token(porter, call, token, bytes);
  placer.place();
  if (busy) core::put_token(porter, call, token, bytes.first, piece, rows + mine * picks);
  placer.finish();
}

// A warp for each piece, in the order of memory. Blocks that each walk a stretch of rows take 14% longer.
template <class Call, class Piece>
__global__ void __launch_bounds__(kPorterThreads, 4) move(const __grid_constant__ Call call) {
  extern __shared__ core::Term lists[];
  const u32 warp = threadIdx.x / kWarp;
  const u32 index = blockIdx.x * (kPorterThreads / kWarp) + warp;
  const u32 pieces = ceil_div<u32>(call.row_bytes, kPieceBytes);
  const u32 item = index / pieces;
  if (item >= static_cast<u32>(call.items)) return;
  Porter<Piece> porter(lists + warp * core::terms_of(call));
  core::move(porter, call, static_cast<i32>(item),
             core::Format::cut(static_cast<i32>(index - item * pieces), kPieceBytes, call.row_bytes));
}

template <class Call>
Kernel mover_of(bool aligned) {
  return {reinterpret_cast<const void*>(aligned ? &move<Call, Vectors> : &move<Call, Skewed>),
          kPorterThreads};
}

}  // namespace

Kernel tally_kernel() { return {reinterpret_cast<const void*>(&number<core::TallyCall>), kPlacerThreads}; }
Kernel place_kernel() { return {reinterpret_cast<const void*>(&number<core::PlaceCall>), kPlacerThreads}; }
Kernel scatter_at_once_kernel() { return {reinterpret_cast<const void*>(&scatter_at_once), kPlacerThreads}; }
Kernel scatter_kernel(bool aligned) { return mover_of<core::ScatterCall>(aligned); }
Kernel slab_kernel(bool aligned) { return mover_of<core::SlabCall>(aligned); }
Kernel gather_kernel(bool aligned) { return mover_of<core::GatherCall>(aligned); }

}  // namespace ferry::gpu
