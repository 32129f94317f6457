// The weighted sum of rows, with the bits that the GPU gives.
#pragma once

#include <span>

#include "core/ring.hpp"
#include "cpu/backlog.hpp"

namespace ferry::cpu {

// Starts from +0, adds each term by an FP32 fused multiply-add, multiplies by `factor`, and rounds to nearest
// even. Every NaN comes out as the positive one with all bits set. `backlog` goes on between runs of vectors.
void sum(std::span<const core::Term> terms, Place out, i32 bytes, Type type, float factor = 1,
         Backlog* backlog = nullptr);

}  // namespace ferry::cpu
