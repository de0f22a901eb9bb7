// NEON with i8mm, whose one instruction multiplies two tokens by two rows over eight columns.
#include "neon.h"

namespace hloserve {
namespace {

constexpr int kFewestTokens = 4;  // With fewer, regrouping the weights takes more instructions than it saves.

// Each two quads of a vector's four rows become the eight columns of rows 0 and 1, and those of rows 2 and 3.
template <Format F>
struct PairedBlock : HeldBlock<F> {
  using Held = HeldBlock<F>;
  using Held::codes;
  static constexpr int kTokens = 2;

  INLINE PairedBlock(const uint8_t* panel, uint64_t block, int row) : Held(panel, block, row) {
    UNROLL for (int part = 0; part < Held::kParts; ++part) {
      UNROLL for (int i = 0; i < Held::kQuads; i += 2) {
        UNROLL for (int v = 0; v < kHeldVectors; ++v) {
          const int32x4x2_t pairs = vzipq_s32(codes[part][i][v], codes[part][i + 1][v]);
          codes[part][i][v] = pairs.val[0], codes[part][i + 1][v] = pairs.val[1];
        }
      }
    }
  }

  // A lone token is paired with itself.
  template <int Tokens>
  INLINE void dot(const QuantisedBlock* x, int part, Ints (&dots)[Tokens][kHeldVectors]) const {
    const QuantisedBlock &first = x[0], &second = x[Tokens - 1];
    Ints squares[kHeldVectors][2];  // Each has the first token's two sums, and then the second's.
    UNROLL for (int v = 0; v < kHeldVectors; ++v) squares[v][0] = squares[v][1] = low_halves(Held::start(first, part), Held::start(second, part));
    UNROLL for (int i = 0; i < Held::kQuads; i += 2) {
      const int column = 4 * (part * Held::kQuads + i);
      const int8x16_t activations = vcombine_s8(vld1_s8(first.codes + column), vld1_s8(second.codes + column));
      UNROLL for (int v = 0; v < kHeldVectors; ++v) {
        UNROLL for (int half = 0; half < 2; ++half) {
          squares[v][half] = vmmlaq_s32(squares[v][half], activations, (int8x16_t)codes[part][i + half][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < kHeldVectors; ++v) {
      dots[Tokens - 1][v] = high_halves(squares[v][0], squares[v][1]);
      dots[0][v] = low_halves(squares[v][0], squares[v][1]);
    }
  }

  static INLINE Ints low_halves(Ints a, Ints b) { return (Ints)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
  static INLINE Ints high_halves(Ints a, Ints b) { return (Ints)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }
};

void multiply_in_pairs(const Product& product) {
  if (!is_quantised(product.format) || product.tokens < kFewestTokens) return kNeon.multiply(product);
  with_format(product.format, [&](auto format) {
    constexpr Format F = decltype(format)::value;
    if constexpr (is_quantised(F)) multiply_quantised<PairedBlock<F>>(product);
  });
}

}  // namespace

Isa neon_i8mm() {
  Isa isa = kNeon;
  isa.name = "neon_i8mm";
  isa.multiply = multiply_in_pairs;
  return isa;
}

}  // namespace hloserve
