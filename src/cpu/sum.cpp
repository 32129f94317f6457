#include "cpu/sum.hpp"

#include "cpu/scalar.hpp"

// Highway compiles the rest of this file once for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sum.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ferry::cpu::HWY_NAMESPACE {
namespace {

#if HWY_NATIVE_FMA
namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vector = hn::Vec<Floats>;
using Shorts = hn::Repartition<u16, Floats>;
using Halves = hn::Rebind<hwy::float16_t, Floats>;

constexpr u32 kUpperHalf = 0xffff'0000;
// Less far than a copy looks, as a sum reads many rows side by side.
constexpr i32 kAheadBytes = kPrefetchBytes / 2;

template <class Tag>
HWY_INLINE hn::Vec<Tag> get(Tag tag, const byte* from, i32 vector = 0) {
  return hn::LoadU(tag, reinterpret_cast<const hn::TFromD<Tag>*>(from) + vector * hn::Lanes(tag));
}

template <class Tag>
HWY_INLINE void put(hn::Vec<Tag> elements, Tag tag, bool bypass, byte* to, i32 vector = 0) {
  auto* const there = reinterpret_cast<hn::TFromD<Tag>*>(to) + vector * hn::Lanes(tag);
  bypass ? hn::Stream(elements, tag, there) : hn::StoreU(elements, tag, there);
}

// Adds two vectors' worth of a row. Of bfloat16, one takes the even elements and one the odd, which needs no
// shuffle.
template <Type type>
HWY_INLINE void add_pair(Vector weight, const byte* from, Vector& first, Vector& second) {
  const auto add = [&](auto value, Vector& total) {
    total = hn::MulAdd(weight, hn::BitCast(Floats(), value), total);
  };
  if constexpr (type == Type::float32) {
    add(get(Floats(), from), first);
    add(get(Floats(), from, 1), second);
  } else if constexpr (type == Type::float16) {
    add(hn::PromoteTo(Floats(), get(Halves(), from)), first);
    add(hn::PromoteTo(Floats(), get(Halves(), from, 1)), second);
  } else {
    const auto both = hn::BitCast(Words(), get(Shorts(), from));
    add(hn::ShiftLeft<16>(both), first);
    add(hn::And(both, hn::Set(Words(), kUpperHalf)), second);
  }
}

// Puts the canonical NaN in `bits` wherever `value` is one.
HWY_INLINE hn::Vec<Words> or_nan(Vector value, hn::Vec<Words> bits) {
  return hn::IfThenElse(hn::RebindMask(Words(), hn::IsNaN(value)), hn::Set(Words(), kCanonicalNan), bits);
}

HWY_INLINE Vector canonical(Vector value) {
  return hn::BitCast(Floats(), or_nan(value, hn::BitCast(Words(), value)));
}

// Rounds to the nearest even, in the upper half of each word. Highway 1.0 would truncate.
HWY_INLINE hn::Vec<Words> to_bfloat16(Vector value) {
  const auto bits = hn::BitCast(Words(), value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  return or_nan(value, hn::Add(bits, hn::Add(odd, hn::Set(Words(), 0x7fff))));
}

template <Type type>
HWY_INLINE void store_pair(Vector first, Vector second, bool bypass, byte* to) {
  if constexpr (type == Type::float32) {
    put(canonical(first), Floats(), bypass, to);
    put(canonical(second), Floats(), bypass, to, 1);
  } else if constexpr (type == Type::float16) {
    put(hn::DemoteTo(Halves(), canonical(first)), Halves(), bypass, to);
    put(hn::DemoteTo(Halves(), canonical(second)), Halves(), bypass, to, 1);
  } else {
    const auto both =
        hn::OrAnd(hn::ShiftRight<16>(to_bfloat16(first)), to_bfloat16(second), hn::Set(Words(), kUpperHalf));
    put(hn::BitCast(Shorts(), both), Shorts(), bypass, to);
  }
}

// Into the second level of cache only: a sum of many rows is quicker so.
HWY_INLINE void prefetch_line(const byte* line) { __builtin_prefetch(line, 0, 2); }

// What lies some way past these bytes.
HWY_INLINE void prefetch(const byte* from, i32 bytes) {
  for (i32 offset = 0; offset < bytes; offset += kCacheLine) prefetch_line(from + offset + kAheadBytes);
}

// The first lines of each row, which nothing lies before.
HWY_INLINE void prefetch_heads(std::span<const core::Term> terms, i32 bytes) {
  for (i32 offset = 0; offset < std::min(bytes, kAheadBytes); offset += kCacheLine) {
    for (const core::Term& term : terms) prefetch_line(term.row + offset);
  }
}

// Returns how many elements it summed. Four sums run side by side, to cover the latency of the multiply-add.
template <Type type>
i32 sum_vectors(std::span<const core::Term> terms, Place out, i32 bytes, float factor) {
  const bool bypass = bypasses(out.cache, out.row);
  const i32 pair = 2 * static_cast<i32>(hn::Lanes(Floats())) * size_of(type);
  prefetch_heads(terms, bytes);
  i32 done = 0;
  for (; done + 2 * pair <= bytes; done += 2 * pair) {
    Vector a = hn::Zero(Floats());
    Vector b = a;
    Vector c = a;
    Vector d = a;
    if (!bypass) prefetch(out.row + done, 2 * pair);
    for (const core::Term& term : terms) {
      prefetch(term.row + done, 2 * pair);
      const Vector weight = hn::Set(Floats(), term.weight);
      add_pair<type>(weight, term.row + done, a, b);
      add_pair<type>(weight, term.row + done + pair, c, d);
    }
    const Vector scale = hn::Set(Floats(), factor);
    store_pair<type>(hn::Mul(a, scale), hn::Mul(b, scale), bypass, out.row + done);
    store_pair<type>(hn::Mul(c, scale), hn::Mul(d, scale), bypass, out.row + done + pair);
  }
  return done / size_of(type);
}
#else
template <Type>
i32 sum_vectors(std::span<const core::Term> /*terms*/, Place /*out*/, i32 /*bytes*/, float /*factor*/) {
  return 0;
}
#endif

template <Type type>
void sum_as(std::span<const core::Term> terms, Place out, i32 bytes, float factor) {
  const i32 summed = sum_vectors<type>(terms, out, bytes, factor);
  sum_scalars<type>(terms, out.row, summed, bytes / size_of(type), factor);
}

void sum_for_target(std::span<const core::Term> terms, Place out, i32 bytes, Type type, float factor) {
  core::with_float(type, [&]<Type kType>() { sum_as<kType>(terms, out, bytes, factor); });
}

}  // namespace
}  // namespace ferry::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry::cpu {

HWY_EXPORT(sum_for_target);

void sum(std::span<const core::Term> terms, Place out, i32 bytes, Type type, float factor) {
  HWY_DYNAMIC_DISPATCH(sum_for_target)(terms, out, bytes, type, factor);
}

}  // namespace ferry::cpu
#endif
