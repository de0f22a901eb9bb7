// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#include <immintrin.h>

constexpr int kLanes = 8;
constexpr int kFloatGroup = 6, kQuantisedGroup = 4, kQueryGroup = 6, kValueVectors = 2, kTileVectors = 2;
constexpr unsigned kByteZeroPoint = 0;
#define SUMS_IN_SHORTS

#include "tiles.h"

namespace hloserve {
namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats widen_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Floats widen_bfloat16(Halves halves) { return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)halves) << 16); }
INLINE Halves narrow_float16(Floats floats) { return (Halves)_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT); }
INLINE Ints widen_int8(const uint8_t* bytes) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))); }

INLINE Codes narrow_int8(Ints ints) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)ints), _mm256_extracti128_si256((__m256i)ints, 1));
  return (Codes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
}

INLINE Ints add_pairs(Ints partial) { return (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1)); }

// Stops GCC from regrouping a chain of additions into a tree that does not fit in the registers.
INLINE Ints in_order(Ints sum) {
  asm("" : "+x"(sum));
  return sum;
}

INLINE Ints dot_bytes(Ints sum, Ints bytes, Ints activations) {
  // The weight's sign moves to the activation: two unsigned bytes times 127 would saturate 16 bits.
  const __m256i signed_activations = _mm256_sign_epi8((__m256i)activations, (__m256i)bytes);
  return in_order(sum + add_pairs((Ints)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)bytes), signed_activations)));
}

INLINE Ints dot_codes(Ints partial, Ints codes, Ints activations) {
  return in_order((Ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16((__m256i)codes, (__m256i)activations)));
}

}  // namespace

extern const Isa kAvx2 = make_isa("avx2");

}  // namespace hloserve
