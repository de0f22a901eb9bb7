// The inner loops of a LoRA adapter, for any vector width. They take one token at a time, so each may have its own.
#pragma once

#include "isa.h"
#include "vectors.h"

namespace hloserve {
namespace {

// Two vectors' worth of numbers. From bfloat16 they are the even and the odd ones, since those take one instruction each.
struct Pair {
  Floats first, second;
};

template <bool IsNarrow>
INLINE Pair load_factors(const uint8_t* factors, int64_t index) {
  if constexpr (!IsNarrow) return {load<Floats>(factors + 4 * index), load<Floats>(factors + 4 * (index + kLanes))};
  const Words both = load<Words>(factors + 2 * index);
  return {(Floats)(both << 16), (Floats)(both & 0xffff0000)};
}

template <bool IsNarrow, int Rows>
INLINE void shrink_rows(const uint8_t* down, int64_t first, const float* x, int64_t columns, float* out) {
  Floats sums[Rows] = {};
  // The rows are too short for the processor to see them coming, so the next ones are fetched in one stream.
  constexpr int kBytes = IsNarrow ? 2 : 4, kStep = Rows * 2 * kLanes * kBytes;
  const uint8_t* next = down + (first + Rows) * columns * kBytes;
  for (int64_t i = 0; i < columns; i += 2 * kLanes, next += kStep) {
    UNROLL for (int byte = 0; byte < kStep; byte += kLine) __builtin_prefetch(next + byte);
    Pair values{load<Floats>(x + i), load<Floats>(x + i + kLanes)};
    if constexpr (IsNarrow) values = {every_other<0>(values.first, values.second), every_other<1>(values.first, values.second)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Pair factors = load_factors<IsNarrow>(down, (first + r) * columns + i);
      sums[r] = multiply_add(factors.second, values.second, multiply_add(factors.first, values.first, sums[r]));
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
  constexpr int kPairs = kPanel / (2 * kLanes);
  Pair sums[kPairs] = {};
  for (int64_t r = 0; r < up.rank; ++r) {
    const Floats value = splat(shrunk[r]);
    UNROLL for (int p = 0; p < kPairs; ++p) {
      const Pair factors = load_factors<IsNarrow>(up.data, r * kPanel + p * 2 * kLanes);
      sums[p] = {multiply_add(factors.first, value, sums[p].first), multiply_add(factors.second, value, sums[p].second)};
    }
  }
  UNROLL for (Pair sum : sums) {
    if constexpr (IsNarrow) sum = {interleave<0>(sum.first, sum.second), interleave<1>(sum.first, sum.second)};
    save(products, load<Floats>(products) + sum.first);
    save(products + kLanes, load<Floats>(products + kLanes) + sum.second);
    products += 2 * kLanes;
  }
}

void shrink(const Factors& down, const float* x, int64_t columns, float* out) {
  down.is_narrow ? shrink_as<true>(down, x, columns, out) : shrink_as<false>(down, x, columns, out);
}

void expand(const Factors& up, const float* shrunk, float* products) {
  up.is_narrow ? expand_as<true>(up, shrunk, products) : expand_as<false>(up, shrunk, products);
}

}  // namespace
}  // namespace hloserve
