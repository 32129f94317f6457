// Moves one piece of a row at a time through a team's shared memory. See core/frame.hpp for what each call promises.
//
// Each transfer is a bulk copy if it can be, and goes through the warp's lanes if not, so the two mix freely.
#pragma once

#include "cuda/geometry.hpp"
#include "cuda/ptx.cuh"
#include "cuda/sum.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

// One team's shared memory, and the barrier of its warps.
class Team {
 public:
  __device__ Team(byte* memory, const Teams& teams, i32 barrier) : memory_(memory), teams_(teams), barrier_(barrier) {}

  [[nodiscard]] __device__ u64* loads() const { return reinterpret_cast<u64*>(memory_); }
  [[nodiscard]] __device__ byte* desk() const { return memory_ + kTeamControlBytes; }
  [[nodiscard]] __device__ const core::Term* terms() const { return reinterpret_cast<core::Term*>(desk()); }
  [[nodiscard]] __device__ byte* note() const { return memory_ + teams_.note_offset; }
  [[nodiscard]] __device__ byte* buffer() const { return memory_ + teams_.buffer_offset; }
  [[nodiscard]] __device__ i32 buffer_bytes() const { return teams_.bytes - teams_.buffer_offset; }
  [[nodiscard]] __device__ i32 streams() const { return teams_.streams; }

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

class Mover {
 public:
  __device__ Mover(Team team, bool bulk) : team_(team), bulk_(ptx::kHasBulk && bulk) {
    if (lane_id() == 0) ptx::init_barrier(team_.loads());
    ptx::fence_shared_proxy();
    __syncwarp();
  }

  // Nothing may be in flight when the memory goes to another use, or the kernel ends.
  __device__ void retire() {
    await();
    flush();
    if (lane_id() == 0) ptx::retire_barrier(team_.loads());
  }

  [[nodiscard]] __device__ byte* note() const { return team_.note(); }
  [[nodiscard]] __device__ const byte* fetched_note() const { return team_.note(); }

  __device__ static void recycle() {
    ptx::wait_for_store_reads();
    ptx::fence_shared_proxy();
    __syncwarp();
  }

  __device__ __forceinline__ void fetch(const byte* row, i32 bytes, core::Reuse reuse) { load(team_.buffer(), row, bytes, reuse); }
  __device__ __forceinline__ void fetch_note(const byte* note, i32 bytes) { load(team_.note(), note, bytes, core::Reuse::soon); }

  __device__ __forceinline__ void await() {
    __syncwarp();
    if (loading_ == 0) return;
    // A load may report its bytes before they are expected: the phase cannot end without this arrival.
    if (lane_id() == 0) ptx::arrive_expecting(team_.loads(), loading_);
    ptx::wait_for_phase(team_.loads(), phase_);
    phase_ ^= 1U;
    loading_ = 0;
    __syncwarp();
  }

  // The result grows from the front of the buffer. Each round shares what is left among the rows.
  __device__ __forceinline__ void sum(const core::Term* terms, i32 count, i32 bytes, Type type) {
    for (i32 done = 0; done < bytes;) {
      const i32 room = (team_.buffer_bytes() - done) / (max(count, 1) * kBufferAlignment) * kBufferAlignment;
      const i32 size = min(room, bytes - done);
      const i32 stride = round_up(size, kBufferAlignment);
      load_terms(terms, count, done, size, stride);
      await();
      team_.lead_sum({done, stride, static_cast<i32>(terms - team_.terms()), count, type});
      done += size;
    }
  }

  __device__ __forceinline__ void store(byte* row, i32 bytes) {
    publish_buffer();
    if (!takes(misalignment(row), bytes)) return vector_store(row, team_.buffer(), bytes);
    if (lane_id() == 0 && bytes > 0) ptx::bulk_store(row, team_.buffer(), bytes, ptx::cache_policy(core::Reuse::none));
    ptx::commit_stores();
  }

  __device__ __forceinline__ void store(const core::Leg* legs, i32 count, i32 bytes, i32 note_bytes) {
    publish_buffer();
    u32 skew = 0;
    for (i32 i = lane_id(); i < count; i += kWarp) skew |= misalignment(legs[i].row);
    if (!takes(__ballot_sync(kAllLanes, skew != 0), bytes)) {
      for (i32 i = 0; i < count; ++i) {
        if (legs[i].row != nullptr) vector_store(legs[i].row, team_.buffer(), bytes);
        if (note_bytes > 0) vector_store(legs[i].note, team_.note(), note_bytes);
      }
      return;
    }
    for (i32 i = lane_id(); i < count; i += kWarp) {
      const core::Leg& leg = legs[i];
      if (leg.row != nullptr && bytes > 0) ptx::bulk_store(leg.row, team_.buffer(), bytes, ptx::cache_policy(leg.reuse));
      if (note_bytes > 0) ptx::bulk_store(leg.note, team_.note(), note_bytes, ptx::cache_policy(core::Reuse::soon));
    }
    ptx::commit_stores();
  }

  // Bulk stores complete in the async proxy: drain them before the flag, or the peer reads stale rows.
  __device__ static void flush() {
    ptx::wait_for_stores();
    ptx::fence_global_proxy();
    __syncwarp();
  }

  // A credit publishes no write. Every byte read from the slot has by now arrived in shared memory, or been stored
  // elsewhere, so no later write to the slot can change it. A release would add a fence of 2 us to the slot's cycle.
  __device__ static void credit(u64& flag, u64 value) { core::store_relaxed(flag, value); }

 private:
  [[nodiscard]] __device__ bool takes(u32 skew, i32 bytes) const { return bulk_ && skew == 0 && bytes % 16 == 0; }

  __device__ static void publish_buffer() {
    ptx::fence_shared_proxy();
    __syncwarp();
  }

  __device__ __forceinline__ void load(byte* shared, const byte* global, i32 bytes, core::Reuse reuse) {
    if (!takes(misalignment(global), bytes)) return vector_load(shared, global, bytes);
    ptx::fence_global_proxy();  // the flag that vouches for these bytes was acquired in the generic proxy
    if (lane_id() == 0 && bytes > 0) ptx::bulk_load(shared, global, bytes, team_.loads(), ptx::cache_policy(reuse));
    loading_ += bytes;
  }

  __device__ __forceinline__ void load_terms(const core::Term* terms, i32 count, i32 offset, i32 size, i32 stride) {
    byte* const first = team_.buffer() + offset;
    u32 skew = 0;
    for (i32 i = lane_id(); i < count; i += kWarp) skew |= misalignment(terms[i].row);
    if (!takes(__ballot_sync(kAllLanes, skew != 0), size)) {
      for (i32 i = 0; i < count; ++i) vector_load(first + i * stride, terms[i].row + offset, size);
      return;
    }
    ptx::fence_global_proxy();
    for (i32 i = lane_id(); i < count; i += kWarp) {
      ptx::bulk_load(first + i * stride, terms[i].row + offset, size, team_.loads(), ptx::cache_policy(terms[i].reuse));
    }
    loading_ += count * size;
  }

  Team team_;
  bool bulk_;
  u32 phase_ = 0;
  u32 loading_ = 0;  // bytes of bulk loads since the last `await`
};

}  // namespace ferry::gpu
