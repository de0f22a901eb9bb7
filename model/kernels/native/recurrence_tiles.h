// The inner loop of gated linear attention: a head's state is decayed, added to and read in one pass.
#pragma once

#include "recurrence.h"
#include "vectors.h"

namespace hloserve {
namespace {

constexpr int kStateVectors = 4;  // Of a row at a time. Their sums and values fit in 16 registers.

// For the columns from `first` on that `Vectors` vectors hold. Unless they are `Whole`, the last may be partly past the end.
template <int Vectors, bool Whole>
OWN_FUNCTION void recur_columns(const HeadToken& token, int64_t first) {
  const int64_t depth = token.depth, width = token.width;
  const float *before = token.before, *key = token.key, *decay = token.decay, *query = token.query;
  float* after = token.after;
  const auto count = [&](int v) { return Whole ? kLanes : width - first - v * kLanes; };
  const auto read = [&](const float* row, int v) { return load_some(row + first + v * kLanes, count(v)); };
  const auto decayed = [&](int64_t row, int v, Floats share) { return before ? read(before + row * width, v) * share : Floats{}; };

  Floats values[Vectors], sums[Vectors] = {};
  UNROLL for (int v = 0; v < Vectors; ++v) values[v] = read(token.value, v);
  if (token.rate) {
    Floats known[Vectors] = {};
    for (int64_t row = 0; row < depth; ++row) {
      const Floats share = splat(decay[row]), own_key = splat(key[row]);
      UNROLL for (int v = 0; v < Vectors; ++v) known[v] = multiply_add(decayed(row, v, share), own_key, known[v]);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) values[v] = (values[v] - known[v]) * read(token.rate, v);
  }
  for (int64_t row = 0; row < depth; ++row) {
    const Floats share = splat(decay[row]), own_key = splat(key[row]), own_query = splat(query[row]);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats state = multiply_add(own_key, values[v], decayed(row, v, share));
      save_some(after + row * width + first + v * kLanes, count(v), state);
      sums[v] = multiply_add(state, own_query, sums[v]);
    }
  }
  UNROLL for (int v = 0; v < Vectors; ++v) save_some(token.out + first + v * kLanes, count(v), sums[v]);
}

void recur(const HeadToken& token) {
  int64_t first = 0;
  for (; first + kStateVectors * kLanes <= token.width; first += kStateVectors * kLanes) recur_columns<kStateVectors, true>(token, first);
  for (; first < token.width; first += kLanes) recur_columns<1, false>(token, first);
}

}  // namespace
}  // namespace hloserve
