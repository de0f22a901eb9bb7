// The inner loops of a linear layer, for any vector width.
//
// A lane is an output row, so nothing is summed across lanes, and each output is summed from the first
// column to the last however many tokens go with it. That keeps results independent of the batch.
#pragma once

#include "isa.h"
#include "vectors.h"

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

void quantise(Format format, const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride) {
  const Layout layout = layout_of(format);
  const uint32_t zero_point = layout.bits == 8 ? kByteZeroPoint : layout.zero_point;
  // In two passes, because one long chain of dependent instructions for each block would leave the processor idle.
  for (int64_t block = 0; block < blocks; ++block) {
    Ints magnitude{};  // Compared as integers, a NaN is the largest of all, and so it reaches the output.
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      magnitude = larger(magnitude, load<Ints>(x + block * kBlock + i) & 0x7fffffff);
    }
    save(&out[block * out_stride].scale, largest_lane<int32_t>(magnitude));
  }
  for (int64_t block = 0; block < blocks; ++block, x += kBlock, out += out_stride) {
    const float largest = out->scale, inverse = 127.0f / (largest > 1e-30f ? largest : 1e-30f);
    Words halves[2] = {};
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Ints codes = nearest_integer(load<Floats>(x + i) * inverse);
      halves[2 * i / kBlock] += (Words)codes;
      save(out->codes + i, narrow_int8(codes));
    }
    const uint32_t sum = sum_lanes<uint32_t>(halves[0] + halves[1]);
    const uint32_t second = layout.subscales == 2 ? sum_lanes<uint32_t>(halves[1]) : 0;
    out->scale = largest * (1.0f / 127);
    out->total = out->scale * static_cast<int32_t>(sum);
    out->starts[0] = static_cast<int32_t>(load<uint32_t>(&kRounder) - (sum - second) * zero_point);
    out->starts[1] = static_cast<int32_t>(load<uint32_t>(&kRounder) - second * zero_point);
  }
}

// Integer dot products times their weights' scales. A sum starts from the bits of kRounder, less what the weights' zero
// point adds, and so it ends as the float kRounder + dot. A scale times kRounder is exact, so one fused multiply-add
// both converts the sum and scales it.
INLINE Floats scale_dots(Ints dots, Floats scales) {
#if defined(__FMA__) || defined(__ARM_FEATURE_DOTPROD)
  return multiply_add((Floats)dots, scales, scales * -kRounder);
#else
  return ((Floats)dots - kRounder) * scales;
#endif
}

// Both activations are x * sigmoid(y), since 1 + tanh(y / 2) is 2 * sigmoid(y).
void gate(Activation activation, float* gates, const float* ups, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(gates + i);
    const Floats y = activation == Activation::kSilu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    save(gates + i, x / (1.0f + exponential(-y)) * load<Floats>(ups + i));
  }
}

template <Format F>
INLINE Floats load_weights(const uint8_t* tile, int index) {
  if constexpr (F == Format::kFloat32) return load<Floats>(tile + 4 * index);
  else if constexpr (F == Format::kBfloat16) return widen_bfloat16(load<Halves>(tile + 2 * index));
  else return widen_float16(load<Halves>(tile + 2 * index));
}

// A float tile is [kBlock][kPanel].
template <Format F, int Tokens, int Vectors>
INLINE void add_float_tile(const uint8_t* tile, int row, const float* x, const uint8_t* prefetch, uint64_t prefetch_bytes,
                           Floats (&sums)[Tokens][Vectors]) {
  constexpr int kLines = (Vectors * kLanes * layout_of(F).bits / 8 + kLine - 1) / kLine;  // Read for each column.
  _Pragma("GCC unroll 2") for (int column = 0; column < kBlock; ++column) {
    // Spread out, because a whole tile's prefetches at once would fill the queue and stall the arithmetic.
    UNROLL for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(prefetch + column * prefetch_bytes / kBlock + line * kLine);
    }
    Floats weights[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load_weights<F>(tile, column * kPanel + row + v * kLanes);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const Floats activation = splat(x[t * kBlock + column]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = multiply_add(weights[v], activation, sums[t][v]);
    }
  }
}

// Columns 4 * quad to 4 * quad + 3 of a vector of rows, a byte each.
template <int Bits>
INLINE Ints unpack_quad(const uint8_t* codes, int quad) {
  const auto plane = [codes](int index) { return load<Words>(codes + 4 * kPanel * index); };
  if constexpr (Bits == 8) return (Ints)(plane(quad) ^ kByteZeroPoint * 0x01010101u);
  const Words low = plane(quad / 2) >> (quad % 2 * 4) & 0x0f0f0f0f;
  if constexpr (Bits == 4) return (Ints)low;
  const int bit = quad * (Bits - 4), shift = bit % 8;
  const Words high = shift < 4 ? plane(4 + bit / 8) << (4 - shift) : plane(4 + bit / 8) >> (shift - 4);
  return (Ints)(low | (high & (Bits == 5 ? 0x10101010 : 0x30303030)));
}

// The integer dot products of the columns that share weight scale number `part` of a block.
template <int Bits, int Quads, int Tokens, int Vectors>
INLINE void dot_quads(const uint8_t* codes, const QuantisedBlock* x, int part, Ints (&dots)[Tokens][Vectors]) {
#ifdef SUMS_IN_SHORTS
  constexpr int kQuadsInShorts = 128 >> Bits;  // Times 2 * 127 * (2^Bits - 1), this stays below 2^15.
  Ints partial[Tokens][Vectors] = {};
#endif
  UNROLL for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = splat(x[t].starts[part]);
  }
  UNROLL for (int i = 0; i < Quads; ++i) {
    const int quad = part * Quads + i;
    Ints weights[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = unpack_quad<Bits>(codes + 4 * v * kLanes, quad);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const Ints activations = splat(load<int32_t>(x[t].codes + 4 * quad));
      UNROLL for (int v = 0; v < Vectors; ++v) {
#ifdef SUMS_IN_SHORTS
        if constexpr (Bits < 8) {
          partial[t][v] = dot_codes(partial[t][v], weights[v], activations);
          if ((i + 1) % kQuadsInShorts == 0) dots[t][v] += add_pairs(partial[t][v]), partial[t][v] = Ints{};
          continue;
        }
#endif
        dots[t][v] = dot_bytes(dots[t][v], weights[v], activations);
      }
    }
  }
}

template <Format F, int Tokens, int Vectors>
INLINE void add_quantised_block(const uint8_t* tile, int block, int row, const QuantisedBlock* x,
                                Floats (&sums)[Tokens][Vectors]) {
  constexpr Layout kLayout = layout_of(F);
  constexpr int kParts = kLayout.subscales == 2 ? 2 : 1;
  // The scales, and the minimums after them, are a float16 for each row and then their 8-bit factors.
  const auto factor = [=](const uint8_t* header, int part, int v) {
    const int first = row + v * kLanes;
    const Floats whole = widen_float16(load<Halves>(header + 2 * first));
    if constexpr (kLayout.subscales == 0) return whole;
    return whole * __builtin_convertvector(widen_int8(header + (2 + block * kParts + part) * kPanel + first), Floats);
  };
  UNROLL for (int part = 0; part < kParts; ++part) {
    Ints dots[Tokens][Vectors];
    dot_quads<kLayout.bits, kBlock / 4 / kParts>(tile + header_bytes(F) + block * block_bytes(F) + 4 * row, x, part, dots);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats scales = factor(tile, part, v);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        sums[t][v] = multiply_add(scale_dots(dots[t][v], scales), splat(x[t].scale), sums[t][v]);
      }
      if constexpr (kLayout.has_minimums) {
        const Floats minimums = -factor(tile + header_bytes(F) / 2, part, v);
        UNROLL for (int t = 0; t < Tokens; ++t) sums[t][v] = multiply_add(minimums, splat(x[t].total), sums[t][v]);
      }
    }
  }
}

template <Format F, int Tokens>
OWN_FUNCTION void multiply_group(const Product& product) {
  // A lone token needs more rows in flight to hide the latency of its sums.
  constexpr int kVectors = Tokens == 1 && kPanelVectors >= 4 ? 4 : 2;
  constexpr int kBlocks = layout_of(F).blocks;
  const int64_t prefetch_bytes = product.prefetch_bytes * kVectors / kPanelVectors;
  const uint8_t* prefetch = product.prefetch;
  for (int row = 0; row < kPanel; row += kVectors * kLanes) {
    Floats sums[Tokens][kVectors] = {};
    for (uint64_t block = 0; block < static_cast<uint64_t>(product.tiles) * kBlocks; ++block, prefetch += prefetch_bytes) {
      const uint8_t* tile = product.panel + block / kBlocks * tile_bytes(F);
      if constexpr (is_quantised(F)) {
        for (int64_t offset = 0; offset < prefetch_bytes; offset += kLine) __builtin_prefetch(prefetch + offset);
        const QuantisedBlock* x = static_cast<const QuantisedBlock*>(product.activations) + block * Tokens;
        add_quantised_block<F>(tile, block % kBlocks, row, x, sums);
      } else {
        const float* x = static_cast<const float*>(product.activations) + block * Tokens * kBlock;
        add_float_tile<F>(tile, row, x, prefetch, prefetch_bytes, sums);
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v) save(product.out + t * kPanel + row + v * kLanes, sums[t][v]);
    }
  }
}

template <Format F, int Tokens = is_quantised(F) ? kQuantisedGroup : kFloatGroup>
void multiply_as(const Product& product) {
  if constexpr (Tokens > 1) {
    if (product.tokens < Tokens) return multiply_as<F, Tokens - 1>(product);
  }
  multiply_group<F, Tokens>(product);
}

template <int Code = 0>
void multiply(const Product& product) {
  if constexpr (Format{Code} != Format::kCount) {
    product.format == Format{Code} ? multiply_as<Format{Code}>(product) : multiply<Code + 1>(product);
  }
}

}  // namespace
}  // namespace hloserve
