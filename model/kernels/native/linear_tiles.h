// The inner loops of a linear layer, for any vector width.
//
// A lane is an output row, so nothing is summed across lanes, and each output is summed from the first
// column to the last however many tokens go with it. That keeps results independent of the batch.
#pragma once

#include "quantised_tiles.h"

namespace hloserve {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;

// `x` is padded with zeros to whole blocks.
void normalise(float* x, const float* weight, float epsilon, int64_t columns) {
  Floats squares{};
  for (int64_t i = 0; i < columns; i += kLanes) {
    const Floats value = load<Floats>(x + i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes<float>(squares) / columns + epsilon);
  for (int64_t i = 0; i < columns; ++i) x[i] = x[i] * scale * weight[i];
}

// Both activations are x * sigmoid(y), since 1 + tanh(y / 2) is 2 * sigmoid(y).
void gate(Activation activation, float* gates, const float* ups, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(gates + i);
    const Floats y = activation == Activation::kSilu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    save(gates + i, x / (1.0f + exponential(-y)) * load<Floats>(ups + i));
  }
}

// Floats that are widened to float32. The activations are float32 too.
template <Format F>
struct WidenedFloats {
  using Element = float;
  static constexpr Format kFormat = F;
  static constexpr int kColumns = 1;  // That one step takes.

  static INLINE Floats weights(const uint8_t* tile, int column, int row) {
    if constexpr (F == Format::kFloat32) return load<Floats>(tile + 4 * (column * kPanel + row));
    if constexpr (F == Format::kFloat16) return widen_float16(load<Halves>(tile + 2 * (column * kPanel + row)));
    const Words pairs = load<Words>(tile + 4 * (column / 2 * kPanel + row));
    return (Floats)(column % 2 ? pairs & 0xffff0000 : pairs << 16);
  }
  static INLINE Floats add(Floats sum, Floats weights, const float* x) { return multiply_add(weights, splat(*x), sum); }
};

// `Steps` is WidenedFloats or the like.
template <typename Steps, int Tokens, int Vectors>
INLINE void add_float_tile(const uint8_t* tile, int row, const typename Steps::Element* x, const uint8_t* prefetch,
                           uint64_t prefetch_bytes, Floats (&sums)[Tokens][Vectors]) {
  constexpr int kLines = (2 * Vectors * kLanes * layout_of(Steps::kFormat).bits / 8 + kLine - 1) / kLine;  // Of a pair of columns.
  _Pragma("GCC unroll 1") for (unsigned pair = 0; pair < kBlock / 2; ++pair) {
    // Spread out, because a whole tile's prefetches at once would fill the queue and stall the arithmetic.
    UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(prefetch + pair * prefetch_bytes / (kBlock / 2) + line * kLine);
    const uint8_t* columns = tile + pair * (tile_bytes(Steps::kFormat) / (kBlock / 2));
    UNROLL for (int column = 0; column < 2; column += Steps::kColumns) {
      keep_in_memory(*columns);
      Floats weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = Steps::weights(columns, column, row + v * kLanes);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = pinned(Steps::add(sums[t][v], weights[v], x + 2 * pair + t * kBlock + column));
      }
    }
  }
}

template <typename Steps, int Tokens>
OWN_FUNCTION void multiply_float_group(const Product& product) {
  // One or two tokens need more rows in flight to hide the latency of their sums.
  constexpr int kVectors = Tokens <= 2 && kPanelVectors >= 4 ? 4 : 2;
  const int64_t prefetch_bytes = product.prefetch_bytes * kVectors / kPanelVectors;
  const uint8_t* prefetch = product.prefetch;
  for (int row = 0; row < kPanel; row += kVectors * kLanes) {
    Floats sums[Tokens][kVectors] = {};
    for (int64_t tile = 0; tile < product.tiles; ++tile, prefetch += prefetch_bytes) {
      const auto* x = static_cast<const typename Steps::Element*>(product.activations) + tile * Tokens * kBlock;
      add_float_tile<Steps>(product.panel + tile * tile_bytes(Steps::kFormat), row, x, prefetch, prefetch_bytes, sums);
    }
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v) save(product.out + t * kPanel + row + v * kLanes, sums[t][v]);
    }
  }
}

template <typename Steps, int Tokens = kFloatGroup>
void multiply_floats(const Product& product) {
  if constexpr (Tokens > 1) {
    if (product.tokens < Tokens) return multiply_floats<Steps, Tokens - 1>(product);
  }
  multiply_float_group<Steps, Tokens>(product);
}

// Each group unpacks quantised weights again, so those take as many tokens as they can.
Intake intake(Format format) { return is_quantised(format) ? Intake{Rounding::kBytes, kMaxGroup} : Intake{Rounding::kNone, kFloatGroup}; }

void multiply(const Product& product) {
  with_format(product.format, [&](auto format) {
    constexpr Format F = decltype(format)::value;
    if constexpr (is_quantised(F)) multiply_quantised<HeldBlock<F>>(product);
    else multiply_floats<WidenedFloats<F>>(product);
  });
}

}  // namespace
}  // namespace hloserve
