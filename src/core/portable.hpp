// What lets the protocol compile for both host and device: annotations, integers and atomics.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda/atomic>
#define FERRY_HD __host__ __device__ __forceinline__
// For what runs only when a wait is long. One copy of it serves a whole kernel.
#define FERRY_COLD __host__ __device__ __noinline__ inline
#else
#define FERRY_HD inline
#define FERRY_COLD [[gnu::cold]] inline
#endif

// True in the kernels of cuda/lean.cu and cuda/thrifty.cu, and the second in those of cuda/unmasked.cu too.
// cuda/lean.hpp says which calls the lean ones take. Device code is not linked across files, so they redefine
// nothing.
#if defined(FERRY_LEAN) && defined(__CUDA_ARCH__)
#define FERRY_IS_LEAN true
#else
#define FERRY_IS_LEAN false
#endif
#if defined(FERRY_UNMASKED) && defined(__CUDA_ARCH__)
#define FERRY_IS_UNMASKED true
#else
#define FERRY_IS_UNMASKED FERRY_IS_LEAN
#endif

// Whether a dispatch has the code of core/columns.hpp: on a CPU, and in the kernel of cuda/thrifty.cu.
#if defined(FERRY_THRIFTY) || !defined(__CUDA_ARCH__)
#define FERRY_CAN_LIST true
#else
#define FERRY_CAN_LIST false
#endif
// And that of core/held_rows.hpp: only in that kernel.
#if defined(FERRY_THRIFTY) && defined(__CUDA_ARCH__)
#define FERRY_CAN_HOLD true
#else
#define FERRY_CAN_HOLD false
#endif

// For a loop whose loads should be in flight together. In a lean kernel they are all of shared memory.
#if FERRY_IS_LEAN
#define FERRY_UNROLL(count) _Pragma("unroll 1")
#elif defined(__CUDA_ARCH__)
#define FERRY_PRAGMA(text) _Pragma(#text)
#define FERRY_UNROLL(count) FERRY_PRAGMA(unroll count)
#else
#define FERRY_UNROLL(count)
#endif

// For a loop over an array that is to stay in registers.
#ifdef __CUDA_ARCH__
#define FERRY_UNROLL_FULLY _Pragma("unroll")
#else
#define FERRY_UNROLL_FULLY
#endif

namespace ferry {

using std::byte;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

template <class T>
FERRY_HD constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}

template <class T>
FERRY_HD constexpr T round_up(T value, T unit) {
  return ceil_div(value, unit) * unit;
}

namespace core {

// Whoever can see an atomic: other ranks and the host, or only this rank's own workers.
enum class Scope : u8 { system, rank };

#ifdef __CUDA_ARCH__
namespace atomics = ::cuda::std;
template <class T, Scope scope>
using AtomicRef =
    ::cuda::atomic_ref<T, scope == Scope::system ? ::cuda::thread_scope_system : ::cuda::thread_scope_device>;
#else
namespace atomics = ::std;
template <class T, Scope>
using AtomicRef = std::atomic_ref<T>;
#endif

template <Scope scope = Scope::system, class T>
FERRY_HD T load_acquire(T& word) {
  return AtomicRef<T, scope>(word).load(atomics::memory_order_acquire);
}

template <Scope scope = Scope::system, class T>
FERRY_HD T load_relaxed(T& word) {
  return AtomicRef<T, scope>(word).load(atomics::memory_order_relaxed);
}

template <class T>
FERRY_HD void store_release(T& word, T value) {
  AtomicRef<T, Scope::system>(word).store(value, atomics::memory_order_release);
}

template <Scope scope = Scope::system, class T>
FERRY_HD void store_relaxed(T& word, T value) {
  AtomicRef<T, scope>(word).store(value, atomics::memory_order_relaxed);
}

// Read-modify-writes stay inside a rank: a window may be host memory, where a GPU has none.

template <class T>
FERRY_HD T add_relaxed(T& word, T value) {
#ifdef __CUDA_ARCH__
  // Unlike an `atomic_ref`, this does not wait for a result that is not used.
  using Word = std::conditional_t<sizeof(T) == sizeof(u64), unsigned long long, u32>;
  __builtin_assume(__isGlobal(&word));
  return static_cast<T>(atomicAdd(reinterpret_cast<Word*>(&word), static_cast<Word>(value)));
#else
  return AtomicRef<T, Scope::rank>(word).fetch_add(value, atomics::memory_order_relaxed);
#endif
}

// Adds 1 to a count below 2^31. A GPU's compiler would share a plain addition among the lanes of a warp,
// which then waits for the result at once.
FERRY_HD u32 take_ticket(u32& word) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(&word));
  return atomicInc(&word, INT32_MAX);
#else
  return add_relaxed(word, 1U);
#endif
}

template <class T>
FERRY_HD T add_acq_rel(T& word, T value) {
  return AtomicRef<T, Scope::rank>(word).fetch_add(value, atomics::memory_order_acq_rel);
}

FERRY_HD void add_release(u32& word, u32 value) {
  AtomicRef<u32, Scope::rank>(word).fetch_add(value, atomics::memory_order_release);
}

FERRY_HD void set_bits(u32& word, u32 bits) {
  AtomicRef<u32, Scope::rank>(word).fetch_or(bits, atomics::memory_order_relaxed);
}

// Sets a word that is still 0, and returns whether it was.
template <class T>
FERRY_HD bool claim(T& word, T value) {
  T expected = 0;
  return AtomicRef<T, Scope::rank>(word).compare_exchange_strong(expected, value,
                                                                 atomics::memory_order_relaxed);
}

// Sets a word that is still below `base` to `base + offer`. Returns how far it then lies above `base`.
FERRY_HD u64 raise_once(u64& word, u64 base, u64 offer) {
  const AtomicRef<u64, Scope::rank> atomic(word);
  u64 seen = atomic.load(atomics::memory_order_acquire);
  if (seen < base && atomic.compare_exchange_strong(seen, base + offer, atomics::memory_order_acq_rel))
    return offer;
  return seen - base;
}

// True for the one caller that raises the word.
FERRY_HD bool raise_to(u64& word, u64 value) {
  const AtomicRef<u64, Scope::rank> atomic(word);
  u64 seen = atomic.load(atomics::memory_order_relaxed);
  return seen < value && atomic.compare_exchange_strong(seen, value, atomics::memory_order_relaxed);
}

// An ordinary store, of a word that need not stay in the cache.
template <class T>
FERRY_HD void store_streaming(T& word, T value) {
#ifdef __CUDA_ARCH__
  __stcs(&word, value);
#else
  word = value;
#endif
}

FERRY_HD int count_ones(u32 bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

FERRY_HD int ones_below(u32 bits, int place) { return count_ones(bits & ((1U << place) - 1)); }
FERRY_HD int lowest_one(u32 bits) { return count_ones(~bits & (bits - 1)); }

}  // namespace core
}  // namespace ferry
