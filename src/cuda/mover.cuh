// Moves one piece of a row at a time through a team's shared memory. core/frame.hpp has the contract.
#pragma once

#include "cuda/cast.cuh"
#include "cuda/geometry.hpp"
#include "cuda/ptx.cuh"
#include "cuda/sum.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

// One team's shared memory, and the barrier of its warps.
class Team {
 public:
  __device__ Team(byte* memory, const Teams& teams, i32 barrier)
      : memory_(memory), teams_(teams), barrier_(barrier) {}

  [[nodiscard]] __device__ u64* loads() const { return reinterpret_cast<u64*>(memory_); }
  [[nodiscard]] __device__ byte* desk() const { return memory_ + kTeamControlBytes; }
  [[nodiscard]] __device__ const core::Term* terms() const { return reinterpret_cast<core::Term*>(desk()); }
  [[nodiscard]] __device__ byte* note() const { return memory_ + teams_.note_offset; }
  [[nodiscard]] __device__ byte* buffer() const { return memory_ + teams_.buffer_offset; }
  [[nodiscard]] __device__ i32 buffer_bytes() const { return teams_.bytes - teams_.buffer_offset; }
  [[nodiscard]] __device__ i32 streams() const { return teams_.streams; }
  [[nodiscard]] __device__ i32 batch() const { return teams_.batch; }
  [[nodiscard]] __device__ bool prefetches() const { return teams_.prefetches; }

  // The first warp has the whole team sum what it has loaded.
  __device__ __forceinline__ void lead_sum(Summands rows) const {
    if (lane_id() == 0) order() = rows;
    sync();
    take_part(rows, lane_id());
  }

  __device__ __forceinline__ void help(i32 thread) const {
    for (sync(); order().count != kDismissed; sync()) take_part(order(), thread);
  }

  __device__ void dismiss() const {
    if (lane_id() == 0) order().count = kDismissed;
    sync();
  }

 private:
  static constexpr i32 kDismissed = -1;
  static_assert(sizeof(u64) + sizeof(Summands) <= kTeamControlBytes);

  [[nodiscard]] __device__ Summands& order() const { return *reinterpret_cast<Summands*>(loads() + 1); }

  __device__ __forceinline__ void take_part(Summands rows, i32 thread) const {
    sum_share(rows, buffer(), terms(), thread, teams_.warps * kWarp);
    ptx::fence_shared_proxy();  // bulk copies will read this thread's sums, or overwrite what it read
    sync();
  }

  __device__ void sync() const {
    if (teams_.warps == 1) return __syncwarp();
    ptx::sync_team(barrier_, teams_.warps * kWarp);
  }

  byte* memory_;
  const Teams& teams_;
  i32 barrier_;
};

// `kBulk`: every row of the call lies at a multiple of 16 bytes, and the GPU has bulk copies.
template <bool kBulk>
class Mover {
 public:
  // A barrier has ended the memory's last use, and the fence orders that before the copies.
  __device__ explicit Mover(Team team) : team_(team) {
    if (kBulk && lane_id() == 0) ptx::init_barrier(team_.loads());
    fence_buffer();
  }

  // No copy may still touch the memory when it goes to another use, or the kernel ends.
  __device__ void retire() {
    await();
    recycle();
    if (kBulk && lane_id() == 0) ptx::retire_barrier(team_.loads());
  }

  [[nodiscard]] __device__ const Team& team() const { return team_; }
  [[nodiscard]] __device__ byte* note() const { return team_.note(); }

  __device__ static void recycle() {
    if (kBulk) ptx::wait_for_store_reads();
    __syncwarp();
  }

  __device__ static void bring_to_cache(const byte* row, i32 bytes) {
    if (kBulk && bytes > 0 && ptx::elect()) ptx::bulk_prefetch(row, bytes);
  }
  __device__ void prefetch(const byte* row, i32 bytes) const {
    if (team_.prefetches()) bring_to_cache(row, bytes);
  }

  __device__ void fetch(const byte* row, i32 bytes, core::Source /*source*/ = {}) {
    load(1, bytes, [&](i32) { return Transfer{team_.buffer(), row}; });
  }

  // A bulk copy would wait its turn behind the block's rows.
  __device__ void fetch_note(const core::Leg& leg, i32 bytes) {
    const byte* const note = leg.note;
    for (const u32 i : core::Indices<u32>(16 * lane_id(), bytes, 16 * kWarp))
      *reinterpret_cast<uint4*>(team_.note() + i) = *reinterpret_cast<const uint4*>(note + i);
  }

  __device__ void await() {
    if (!kBulk) Warp::await_copies();
    __syncwarp();
    // The lanes agree, and the vote tells the compiler.
    if (!kBulk || Warp::vote(loading_ != 0) == 0) return;
    // A load may report its bytes before they are expected: the phase cannot end without this arrival.
    if (lane_id() == 0) ptx::arrive_expecting(team_.loads(), loading_);
    ptx::wait_for_phase(team_.loads(), phase_);
    phase_ ^= 1U;
    loading_ = 0;
    __syncwarp();
  }

  // The result grows from the front of the buffer. Each round shares what is left among the rows.
  __device__ __forceinline__ void sum(const core::Term* terms, i32 count, i32 bytes, Type type,
                                      core::Rounding rounding) {
    for (i32 done = 0; done < bytes;) {
      const auto lines = static_cast<u32>(team_.buffer_bytes() - done) / kBufferAlignment;
      const auto room = static_cast<i32>(lines / max(count, 1) * kBufferAlignment);
      const i32 size = min(room, bytes - done);
      const auto stride = static_cast<i32>(round_up<u32>(size, kBufferAlignment));
      load(count, size,
           [&](i32 i) { return Transfer{team_.buffer() + done + i * stride, terms[i].row + done}; });
      await();
      team_.lead_sum({done, stride, static_cast<i32>(terms - team_.terms()), count, type, rounding});
      done += size;
    }
  }

  [[nodiscard]] __device__ __forceinline__ float largest(i32 elements, Type type) const {
    const float largest = largest_in(team_.buffer(), elements, type);
    Warp::converge();
    fence_buffer();
    return largest;
  }

  __device__ __forceinline__ void cast(const core::Cast& cast) {
    cast_piece(cast, team_.buffer());
    Warp::converge();
  }

  __device__ void store(byte* row, i32 bytes) {
    for_each(1, [&](i32) { write(row, team_.buffer(), bytes, core::Reuse::none); });
    if (kBulk) ptx::commit_stores();
  }

  __device__ void store(const core::Leg* legs, i32 count, i32 bytes, i32 note_bytes) {
    if (note_bytes > 0) fence_buffer();  // A cast comes with a note, and a sum has its own fence.
    for_each(count, [&](i32 i) {
      if (legs[i].row != nullptr) write(legs[i].row, team_.buffer(), bytes, legs[i].reuse);
      if (note_bytes > 0 && legs[i].note != nullptr)
        write(legs[i].note, team_.note(), note_bytes, core::Reuse::soon);
    });
    if (kBulk) ptx::commit_stores();
  }

  // Bulk stores complete in the async proxy: drain them before the flag, or the peer reads stale rows.
  __device__ static void flush() {
    if (kBulk) {
      ptx::wait_for_stores();
      ptx::fence_global_proxy();
    }
    __syncwarp();
  }

 private:
  struct Transfer {
    byte* shared;
    const byte* global;
  };

  // One lane issues the bulk copies, and the warp shares each vector copy.
  template <class Issue>
  __device__ __forceinline__ static void for_each(i32 count, Issue issue) {
    if (kBulk && !ptx::elect()) return;
#pragma unroll 1
    for (i32 i = 0; i < count; ++i) issue(i);
  }

  // Orders the lanes' accesses to shared memory before the copies that follow.
  __device__ static void fence_buffer() {
    if (kBulk) ptx::fence_shared_proxy();
    __syncwarp();
  }

  template <class TransferOf>
  __device__ __forceinline__ void load(i32 count, i32 bytes, TransferOf transfer_of) {
    if (bytes == 0) return;
    if (kBulk)
      ptx::fence_global_proxy();  // the flag that vouches for these bytes was acquired in the generic proxy
    for_each(count, [&](i32 i) {
      const Transfer transfer = transfer_of(i);
      if (!kBulk) return vector_load(transfer.shared, transfer.global, bytes);
      ptx::bulk_load(transfer.shared, transfer.global, bytes, team_.loads());
    });
    loading_ += count * bytes;
  }

  __device__ __forceinline__ static void write(byte* global, const byte* shared, i32 bytes,
                                               core::Reuse reuse) {
    if (bytes == 0) return;
    if (!kBulk) return vector_store(global, shared, bytes);
    ptx::bulk_store(global, shared, bytes, reuse);
  }

  Team team_;
  u32 phase_ = 0;
  u32 loading_ = 0;  // bytes of bulk loads since the last `await`
};

}  // namespace ferry::gpu
