// The inner loops of a LoRA adapter, for any vector width. They take one token at a time, so each may have its own.
#pragma once

#include "isa.h"
#include "vectors.h"

namespace hloserve {
namespace {

template <bool IsNarrow>
INLINE Floats load_factors(const uint8_t* factors, int64_t index) {
  if constexpr (IsNarrow) return widen_bfloat16(load<Halves>(factors + 2 * index));
  return load<Floats>(factors + 4 * index);
}

template <bool IsNarrow, int Rows>
INLINE void shrink_rows(const uint8_t* down, int64_t first, const float* x, int64_t columns, float* out) {
  Floats sums[Rows] = {};
  // The rows are too short for the processor to see them coming, so the next ones are fetched in one stream.
  constexpr int kBytes = IsNarrow ? 2 : 4, kStep = Rows * kLanes * kBytes;
  const uint8_t* next = down + (first + Rows) * columns * kBytes;
  for (int64_t i = 0; i < columns; i += kLanes, next += kStep) {
    UNROLL for (int byte = 0; byte < kStep; byte += kLine) __builtin_prefetch(next + byte);
    const Floats value = load<Floats>(x + i);
    UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r] = multiply_add(load_factors<IsNarrow>(down, (first + r) * columns + i), value, sums[r]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) out[first + r] = sum_lanes<float>(sums[r]);
}

template <bool IsNarrow>
INLINE void shrink_as(const Factors& down, const float* x, int64_t columns, float* out) {
  constexpr int kRows = 8;  // Enough independent sums to hide the latency of one.
  int64_t row = 0;
  for (; row + kRows <= down.rank; row += kRows) shrink_rows<IsNarrow, kRows>(down.data, row, x, columns, out);
  for (; row < down.rank; ++row) shrink_rows<IsNarrow, 1>(down.data, row, x, columns, out);
}

template <bool IsNarrow>
INLINE void expand_as(const Factors& up, const float* shrunk, float* products) {
  Floats sums[kPanel / kLanes] = {};
  for (int64_t r = 0; r < up.rank; ++r) {
    UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
      sums[v] = multiply_add(load_factors<IsNarrow>(up.data, r * kPanel + v * kLanes), splat(shrunk[r]), sums[v]);
    }
  }
  UNROLL for (int v = 0; v < kPanel / kLanes; ++v) save(products + v * kLanes, load<Floats>(products + v * kLanes) + sums[v]);
}

void shrink(const Factors& down, const float* x, int64_t columns, float* out) {
  down.is_narrow ? shrink_as<true>(down, x, columns, out) : shrink_as<false>(down, x, columns, out);
}

void expand(const Factors& up, const float* shrunk, float* products) {
  up.is_narrow ? expand_as<true>(up, shrunk, products) : expand_as<false>(up, shrunk, products);
}

}  // namespace
}  // namespace hloserve
