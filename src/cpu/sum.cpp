#include "cpu/sum.hpp"

#include "cpu/scalar.hpp"
#include "cpu/tuning.hpp"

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
// With more rows, a sum prefetches in two steps: the first level of cache has no room to look far ahead.
constexpr std::size_t kFewRows = 2;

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

// Makes each NaN the one that is stored as the canonical NaN of `type`.
template <Type type>
HWY_INLINE Vector canonical(Vector value) {
  const u32 bits = type == Type::bfloat16 ? kCanonicalNan & kUpperHalf : kCanonicalNan;
  return hn::IfThenElse(hn::IsNaN(value), hn::BitCast(Floats(), hn::Set(Words(), bits)), value);
}

// Rounds to the nearest even, where Highway 1.0 would truncate.
HWY_INLINE hn::Vec<Shorts> to_bfloat16(Vector even, Vector odd) {
  const auto halves = [](auto vector) { return hn::BitCast(Shorts(), vector); };
  const auto upper = hn::OddEven(halves(odd), halves(hn::ShiftRight<16>(hn::BitCast(Words(), even))));
  const auto lower = hn::OddEven(halves(hn::ShiftLeft<16>(hn::BitCast(Words(), odd))), halves(even));
  // An odd upper half breaks a tie upward.
  const auto up = hn::Gt(hn::OrAnd(lower, upper, hn::Set(Shorts(), 1)), hn::Set(Shorts(), 0x8000));
  return hn::Sub(upper, hn::VecFromMask(Shorts(), up));
}

template <Type type>
HWY_INLINE void store_pair(Vector first, Vector second, bool bypass, byte* to) {
  if constexpr (type == Type::float32) {
    put(first, Floats(), bypass, to);
    put(second, Floats(), bypass, to, 1);
  } else if constexpr (type == Type::float16) {
    put(hn::DemoteTo(Halves(), first), Halves(), bypass, to);
    put(hn::DemoteTo(Halves(), second), Halves(), bypass, to, 1);
  } else {
    put(to_bfloat16(first, second), Shorts(), bypass, to);
  }
}

// What lies some way past these bytes.
HWY_INLINE void prefetch(const byte* from, i32 bytes, bool many, i32 ahead) {
  for (i32 offset = 0; offset < bytes; offset += kCacheLine) {
    if (many) prefetch_line(from + offset + ahead);
    __builtin_prefetch(from + offset + (many ? 4 * kCacheLine : kPrefetchBytes));
  }
}
HWY_INLINE void prefetch_to_write(byte* to, i32 bytes) {
  for (i32 offset = 0; offset < bytes; offset += kCacheLine)
    __builtin_prefetch(to + offset + kSumAheadBytes, 1);
}

// The first lines of each row, which nothing lies before.
HWY_INLINE void prefetch_heads(std::span<const core::Term> terms, i32 bytes) {
  for (i32 offset = 0; offset < bytes; offset += kCacheLine) {
    for (const core::Term& term : terms) prefetch_line(term.row + offset);
  }
}

// Sums runs of one or four pairs of vectors, from byte `done`. Returns where the last whole run ends.
template <Type type, i32 kPairs>
HWY_INLINE i32 sum_runs(std::span<const core::Term> terms, Place out, i32 done, i32 end, float factor,
                        i32 ahead, Backlog* backlog) {
  const bool bypass = bypasses(out.cache, out.row);
  const i32 pair = 2 * static_cast<i32>(hn::Lanes(Floats())) * size_of(type);
  for (; done + kPairs * pair <= end; done += kPairs * pair) {
    if (backlog != nullptr) backlog->go_on();
    // No array holds a scalable vector.
    Vector a = hn::Zero(Floats()), b = a, c = a, d = a, e = a, f = a, g = a, h = a;  // NOLINT(*-isolate-*)
    const auto each_pair = [&](auto work) {
      work(done, a, b);
      if (kPairs == 1) return;
      work(done + pair, c, d);
      work(done + 2 * pair, e, f);
      work(done + 3 * pair, g, h);
    };
    const auto each_total = [&](auto work) {
      each_pair([&](i32, Vector& first, Vector& second) {
        work(first);
        work(second);
      });
    };

    if (!bypass) prefetch_to_write(out.row + done, kPairs * pair);
    for (const core::Term& term : terms) {
      prefetch(term.row + done, kPairs * pair, terms.size() > kFewRows, ahead);
      const Vector weight = hn::Set(Floats(), term.weight);
      each_pair([&](i32 at, Vector& first, Vector& second) {
        add_pair<type>(weight, term.row + at, first, second);
      });
    }
    if (factor != 1) each_total([&](Vector& total) { total = hn::Mul(total, hn::Set(Floats(), factor)); });
    // One look for a NaN serves them all.
    Vector all = hn::Zero(Floats());
    each_total([&](Vector& total) { all = hn::Add(all, total); });
    if (!hn::AllFalse(Floats(), hn::IsNaN(all))) [[unlikely]]
      each_total([](Vector& total) { total = canonical<type>(total); });
    each_pair([&](i32 at, Vector& first, Vector& second) {
      store_pair<type>(first, second, bypass, out.row + at);
    });
  }
  return done;
}

// Returns how many elements it summed.
template <Type type>
HWY_FLATTEN i32 sum_vectors(std::span<const core::Term> terms, Place out, i32 bytes, float factor,
                            Backlog* backlog) {
  const i32 ahead = terms.size() > kFewRows ? tuning().sum_ahead_bytes : kSumAheadBytes;
  prefetch_heads(terms, std::min(bytes, ahead));
  const i32 done = sum_runs<type, 4>(terms, out, 0, bytes, factor, ahead, backlog);
  return sum_runs<type, 1>(terms, out, done, bytes, factor, ahead, backlog) / size_of(type);
}
#else
template <Type>
i32 sum_vectors(std::span<const core::Term> /*terms*/, Place /*out*/, i32 /*bytes*/, float /*factor*/,
                Backlog* /*backlog*/) {
  return 0;
}
#endif

template <Type type>
void sum_as(std::span<const core::Term> terms, Place out, i32 bytes, float factor, Backlog* backlog) {
  const i32 summed = sum_vectors<type>(terms, out, bytes, factor, backlog);
  sum_scalars<type>(terms, out.row, summed, bytes / size_of(type), factor);
}

void sum_for_target(std::span<const core::Term> terms, Place out, i32 bytes, Type type, float factor,
                    Backlog* backlog) {
  core::with_float(type, [&]<Type kType>() { sum_as<kType>(terms, out, bytes, factor, backlog); });
}

}  // namespace
}  // namespace ferry::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry::cpu {

HWY_EXPORT(sum_for_target);

void sum(std::span<const core::Term> terms, Place out, i32 bytes, Type type, float factor, Backlog* backlog) {
  HWY_DYNAMIC_DISPATCH(sum_for_target)(terms, out, bytes, type, factor, backlog);
}

}  // namespace ferry::cpu
#endif
