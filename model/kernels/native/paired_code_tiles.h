// A product of several tokens with 4- or 5-bit weights for AVX-512 with VNNI, with 5 dot products for a block in place of 8.
//
// AMD's cores have two pipes that multiply, and two more that only add. Winograd's inner product, as in paired_tiles.h,
// moves work to those. A weight plus an activation must then fit in a byte, so the activations' codes end at 120 for 4 bits
// and at 112 for 5. The integer sums are exact, so the usual product of those codes gives the same bits.
#pragma once

#include "linear_tiles.h"

namespace hloserve {
namespace {

constexpr int kHalfQuads = kBlock / 8;  // A quad is paired with the one half a block later.
constexpr int kPairedQuads = 3;         // Of each half. That gives both kinds of pipe as much to do.
constexpr int kLeastPairedTokens = 6;   // Fewer do not pay for the weights' own term.

static_assert(2 * kLanes == kBlock, "one vector holds half a block's codes");

constexpr bool has_room_to_pair(Format format) { return layout_of(format).bits <= 5; }

// A dot product takes an unsigned byte and a signed one. A weight is shifted so that its sum with any activation is one.
template <Format F>
struct StepsWithRoom : FinestSteps {
  static constexpr int kToSigned = -(1 << (layout_of(F).bits - 1)), kToUnsigned = 128 + kToSigned;
  static constexpr float kLargestCode = kToUnsigned;
};

INLINE Ints add_bytes(Ints a, Ints b) {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(Ints))));
  return (Ints)((Bytes)a + (Bytes)b);
}

INLINE Ints splat_byte(int value) { return splat(static_cast<int32_t>(static_cast<uint8_t>(value) * 0x01010101u)); }

// These formats have no second part, so that start is free to take the activations' own term off the first.
template <Format F>
void quantise_with_room(const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride) {
  using Steps = StepsWithRoom<F>;
  quantise_in<Steps>(layout_of(F), zero_point_of(F), x, blocks, out, out_stride);
  Ints is_paired;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) is_paired[lane] = lane < 4 * kPairedQuads ? -1 : 0;
  for (int64_t block = 0; block < blocks; ++block, out += out_stride) {
    const auto* codes = reinterpret_cast<const uint8_t*>(out->codes);
    const Ints first = widen_int8(codes), second = widen_int8(codes + kLanes);
    const Ints own_term = second * (first + Steps::kToUnsigned) + first * Steps::kToSigned;
    out->starts[1] = out->starts[0] - sum_lanes<int32_t>(own_term & is_paired);
  }
}

template <Format F>
struct PairedCodes : HeldBlock<F> {
  static constexpr int kTokens = 2;  // The weights and the bytes' sums take the other registers.

  Ints own_terms[kHeldVectors] = {};

  INLINE PairedCodes(const uint8_t* panel, uint64_t block, int row) : HeldBlock<F>(panel, block, row) {
    UNROLL for (int quad = 0; quad < kPairedQuads; ++quad) {
      UNROLL for (int v = 0; v < kHeldVectors; ++v) {
        Ints &first = this->codes[0][quad][v], &second = this->codes[0][quad + kHalfQuads][v];
        first = add_bytes(first, splat_byte(StepsWithRoom<F>::kToSigned));
        second = add_bytes(second, splat_byte(StepsWithRoom<F>::kToUnsigned));
        own_terms[v] = dot_bytes(own_terms[v], second, first);
      }
    }
  }

  template <int Tokens>
  INLINE void dot(const QuantisedBlock* x, int, Ints (&dots)[Tokens][kHeldVectors]) const {
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int v = 0; v < kHeldVectors; ++v) dots[t][v] = splat(x[t].starts[1]) - own_terms[v];
    }
    UNROLL for (int quad = 0; quad < kHalfQuads; ++quad) {
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Ints x0 = splat(load<int32_t>(x[t].codes + 4 * quad)), x1 = splat(load<int32_t>(x[t].codes + 4 * (quad + kHalfQuads)));
        UNROLL for (int v = 0; v < kHeldVectors; ++v) {
          const Ints w0 = this->codes[0][quad][v], w1 = this->codes[0][quad + kHalfQuads][v];
          if (quad < kPairedQuads) dots[t][v] = dot_bytes(dots[t][v], add_bytes(w1, x0), add_bytes(w0, x1));
          else dots[t][v] = dot_bytes(dot_bytes(dots[t][v], w0, x0), w1, x1);
        }
      }
    }
  }
};

// As `quantise`.
void quantise_for_paired_codes(Format format, const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride) {
  with_format(format, [&](auto constant) {
    constexpr Format F = decltype(constant)::value;
    if constexpr (has_room_to_pair(F)) quantise_with_room<F>(x, blocks, out, out_stride);
    else quantise(F, x, blocks, out, out_stride);
  });
}

// As `multiply`, for activations from `quantise_for_paired_codes`.
void multiply_with_paired_codes(const Product& product) {
  with_format(product.format, [&](auto format) {
    constexpr Format F = decltype(format)::value;
    if constexpr (has_room_to_pair(F)) {
      if (product.tokens >= kLeastPairedTokens) return multiply_quantised<PairedCodes<F>>(product);
    }
    multiply(product);
  });
}

}  // namespace
}  // namespace hloserve
