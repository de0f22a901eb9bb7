// Products in bfloat16, for instruction sets that have a dot product of pairs. The activations are rounded to bfloat16.
#pragma once

#include "linear_tiles.h"

namespace hloserve {
namespace {

// To nearest, and ties to even.
INLINE Halves narrow_bfloat16(Floats floats) {
  const Words bits = (Words)floats, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector((bits & 0x7fffffff) > 0x7f800000 ? (Words)splat(0x7fc0) : rounded, Halves);
}

void round_to_bfloat16(Rounding rounding, const float* x, int64_t blocks, uint16_t* out, int64_t out_stride) {
  for (int64_t block = 0; block < blocks; ++block, x += kBlock, out += out_stride) {
#ifdef __AVX512BF16__
    if (rounding == Rounding::kBfloat16) {  // This flushes subnormals, as the dot product would.
      save(out, _mm512_cvtne2ps_pbh(load<Floats>(x + kLanes), load<Floats>(x)));
      continue;
    }
#endif
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Floats floats = load<Floats>(x + i);
      const Halves rounded = narrow_bfloat16(floats);
      save(out + i, rounded);
      if (rounding == Rounding::kTwoBfloat16) save(out + kBlock + i, narrow_bfloat16(floats - widen_bfloat16(rounded)));
    }
  }
}

INLINE Intake intake_of_pairs(Format format) { return format == Format::kBfloat16 ? Intake{Rounding::kBfloat16, kFloatGroup} : intake(format); }

// The counterpart of WidenedFloats. In DotPairs each lane holds two weights, and meets the same two activations.
template <Floats DotPairs(Floats sum, Ints weights, Ints activations)>
struct Bfloat16Pairs {
  using Element = uint16_t;
  static constexpr Format kFormat = Format::kBfloat16;
  static constexpr int kColumns = 2;

  static INLINE Floats weights(const uint8_t* pairs, int, int row) { return load<Floats>(pairs + 4 * row); }
  static INLINE Floats add(Floats sum, Floats weights, const uint16_t* x) { return DotPairs(sum, (Ints)weights, splat(load<int32_t>(x))); }
};

}  // namespace
}  // namespace hloserve
