// A product of many tokens with q8_0 for AVX2, with half as many multiplications. It gives the same bits as the usual one.
//
// Without VNNI, 32 products of bytes take two multiplying instructions, and a core has fewer ports for those than for
// additions. Winograd's inner product (1968) takes one, in 16 bits:
//
//     w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1
//
// The second term is the same for all tokens, and the third for all rows.
#pragma once

#include "linear_tiles.h"

namespace hloserve {
namespace {

static_assert(kLanes * 4 == kBlock, "one vector holds a block's codes");

constexpr int kLeastPairedTokens = 16;  // Fewer do not pay for widening the weights, and for their own term.

typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));

// Adds the products of each two adjacent lanes.
INLINE Ints dot_shorts(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// The even and the odd ones of a vector's signed bytes.
struct Paired {
  Shorts even, odd;

  static INLINE Paired of(Ints bytes) { return {(Shorts)_mm256_slli_epi16((__m256i)bytes, 8) >> 8, (Shorts)bytes >> 8}; }
  INLINE Ints own_term() const { return dot_shorts(even, odd); }
};

// As `quantise`. q8_0 has no second part, so that start is free to take the activations' own term off the first.
void quantise_for_pairs(Format format, const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride) {
  quantise(format, x, blocks, out, out_stride);
  for (int64_t block = 0; format == Format::kQ8_0 && block < blocks; ++block, out += out_stride) {
    out->starts[1] = out->starts[0] - sum_lanes<int32_t>(Paired::of(load<Ints>(out->codes)).own_term());
  }
}

// One token's block, widened.
struct alignas(sizeof(Ints)) PairedToken {
  float even[kLanes], odd[kLanes];  // The bits of two codes for each quad. Broadcasting a float takes only a load.
  float scale;
  int32_t start;
};

struct PairedBlock {
  static constexpr Format kFormat = Format::kQ8_0;
  static constexpr Layout kLayout = layout_of(kFormat);
  static constexpr int kParts = 1, kQuads = kBlock / 4;
  static constexpr int kTokens = 4;  // Their sums leave registers for a quad's weights and activations.

  Paired codes[kQuads][kHeldVectors];
  Ints own_terms[kHeldVectors] = {};
  Floats scales[kHeldVectors], excess[kHeldVectors];  // The latter is what scale_dots takes off.

  INLINE PairedBlock(const uint8_t* panel, uint64_t block, int row) {
    const HeldBlock<kFormat> bytes(panel, block, row);
    UNROLL for (int v = 0; v < kHeldVectors; ++v) {
      scales[v] = bytes.scales[0][v], excess[v] = scales[v] * -kRounder;
      UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        codes[quad][v] = Paired::of(bytes.codes[0][quad][v]);
        own_terms[v] += codes[quad][v].own_term();
      }
    }
  }

  template <int Tokens>
  INLINE void dot(const PairedToken* x, int, Ints (&dots)[Tokens][kHeldVectors]) const {
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int v = 0; v < kHeldVectors; ++v) dots[t][v] = splat(x[t].start) - own_terms[v];
    }
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      Paired weights[kHeldVectors];
      UNROLL for (int v = 0; v < kHeldVectors; ++v) weights[v] = {pinned(codes[quad][v].even), pinned(codes[quad][v].odd)};
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Shorts even = (Shorts)_mm256_broadcast_ss(x[t].even + quad), odd = (Shorts)_mm256_broadcast_ss(x[t].odd + quad);
        UNROLL for (int v = 0; v < kHeldVectors; ++v) {
          dots[t][v] = pinned(dots[t][v] + dot_shorts(weights[v].even + odd, weights[v].odd + even));
        }
      }
    }
  }

  INLINE void accumulate(Ints dots, const PairedToken& x, int, int v, float* sums) const {
    save(sums, multiply_add(multiply_add((Floats)dots, scales[v], excess[v]), splat(x.scale), load<Floats>(sums)));
  }
};

OWN_FUNCTION void multiply_in_pairs(const Product& product) {
  PairedToken tokens[kMaxGroup];
  const QuantisedBlock* widened = nullptr;
  for_each_block<PairedBlock>(product, [&](const PairedBlock& held, const QuantisedBlock* x, int count, float* sums) __attribute__((always_inline)) {
    for (int t = 0; x != widened && t < count; ++t) {  // Once for all the rows of the panel.
      const Paired codes = Paired::of(load<Ints>(x[t].codes));
      save(tokens[t].even, codes.even), save(tokens[t].odd, codes.odd);
      tokens[t].scale = x[t].scale, tokens[t].start = x[t].starts[1];
    }
    widened = x;
    add_block(held, tokens, count, sums);
  });
}

// As `multiply`, for activations from `quantise_for_pairs`.
void multiply_with_pairs(const Product& product) {
  product.format == Format::kQ8_0 && product.tokens >= kLeastPairedTokens ? multiply_in_pairs(product) : multiply(product);
}

}  // namespace
}  // namespace hloserve
