// The inner loops of a LoRA adapter, for any vector width. A token's sums do not depend on those that go with it.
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

template <bool IsNarrow, int Tokens, int Rows>
INLINE void shrink_rows(const Shrinking& shrinking, int64_t token, int64_t row) {
  constexpr int kBytes = IsNarrow ? 2 : 4, kStep = Rows * kLanes * kBytes;
  const int64_t columns = shrinking.columns;
  const float* x = shrinking.x + token * columns;
  const uint8_t* down = shrinking.down.data + row * columns * kBytes;
  // The rows are too short for the processor to see them coming, so the next ones are fetched in one stream.
  const uint8_t* next = down + Rows * columns * kBytes;
  Floats sums[Tokens][Rows] = {};
  for (int64_t i = 0; i < columns; i += kLanes, next += kStep) {
    UNROLL for (int byte = 0; byte < kStep; byte += kLine) __builtin_prefetch(next + byte);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const uint8_t* place = down + (r * columns + i) * kBytes;
      const Floats factors = IsNarrow ? widen_bfloat16(load<Halves>(place)) : load<Floats>(place);
      UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = multiply_add(factors, load<Floats>(x + t * columns + i), sums[t][r]);
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int r = 0; r < Rows; ++r) shrinking.out[(token + t) * shrinking.out_stride + row + r] = sum_lanes<float>(sums[t][r]);
  }
}

template <bool IsNarrow, int Tokens>
INLINE void shrink_tokens(const Shrinking& shrinking, int64_t token) {
  constexpr int kRows = Tokens == 1 ? 8 : 4;  // Enough independent sums to hide the latency of one.
  int64_t row = 0;
  for (; row + kRows <= shrinking.down.rank; row += kRows) shrink_rows<IsNarrow, Tokens, kRows>(shrinking, token, row);
  for (; row < shrinking.down.rank; ++row) shrink_rows<IsNarrow, Tokens, 1>(shrinking, token, row);
}

template <bool IsNarrow, int Tokens>
INLINE void expand_tokens(const Factors& up, const float* shrunk, int64_t shrunk_stride, float* products, int64_t stride) {
  for (int row = 0; row < kPanel; row += 2 * kLanes) {
    Pair sums[Tokens] = {};
    for (int64_t r = 0; r < up.rank; ++r) {
      const Pair factors = load_factors<IsNarrow>(up.data, r * kPanel + row);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Floats value = splat(shrunk[t * shrunk_stride + r]);
        sums[t] = {multiply_add(factors.first, value, sums[t].first), multiply_add(factors.second, value, sums[t].second)};
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t) {
      Pair sum = sums[t];
      if constexpr (IsNarrow) sum = {interleave<0>(sum.first, sum.second), interleave<1>(sum.first, sum.second)};
      float* place = products + t * stride + row;
      save(place, load<Floats>(place) + sum.first);
      save(place + kLanes, load<Floats>(place + kLanes) + sum.second);
    }
  }
}

// Calls body(Constant<is_narrow>, Constant<count>, first) for each few of the tokens, whose sums fit in the registers.
template <typename Body>
INLINE void for_few_tokens(const Factors& factors, int64_t tokens, Body body) {
  constexpr int kTokens = kTileVectors < 4 ? 3 : 4;
  for (int64_t first = 0; first < tokens; first += kTokens) {
    with_constant<kTokens>(tokens - first, [&](auto count) __attribute__((always_inline)) {
      factors.is_narrow ? body(Constant<true>{}, count, first) : body(Constant<false>{}, count, first);
    });
  }
}

void shrink(const Shrinking& shrinking) {
  for_few_tokens(shrinking.down, shrinking.tokens, [&](auto is_narrow, auto count, int64_t first) {
    shrink_tokens<decltype(is_narrow)::value, decltype(count)::value>(shrinking, first);
  });
}

void expand(const Factors& up, const float* shrunk, int64_t shrunk_stride, int64_t tokens, float* products, int64_t stride) {
  for_few_tokens(up, tokens, [&](auto is_narrow, auto count, int64_t first) {
    expand_tokens<decltype(is_narrow)::value, decltype(count)::value>(up, shrunk + first * shrunk_stride, shrunk_stride, products + first * stride, stride);
  });
}

}  // namespace
}  // namespace hloserve
