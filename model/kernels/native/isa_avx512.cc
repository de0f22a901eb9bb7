// AVX-512 without VNNI, as on Skylake servers. The dot products go through 16 bits, as with AVX2.
constexpr unsigned kByteZeroPoint = 0;
#define SUMS_IN_SHORTS

#include "avx512.h"

namespace hloserve {
namespace {

INLINE Ints add_pairs(Ints partial) { return (Ints)_mm512_madd_epi16((__m512i)partial, _mm512_set1_epi16(1)); }

// Keeps a chain of additions a chain: as a tree, it would not fit in the registers.
INLINE Ints in_order(Ints sum) {
  asm("" : "+v"(sum));
  return sum;
}

INLINE Ints dot_bytes(Ints sum, Ints bytes, Ints activations) {
  // There is no sign instruction at this width, so the activations are negated under a mask.
  const __mmask64 is_negative = _mm512_movepi8_mask((__m512i)bytes);
  const __m512i signed_activations = _mm512_mask_sub_epi8((__m512i)activations, is_negative, __m512i{}, (__m512i)activations);
  return in_order(sum + add_pairs((Ints)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)bytes), signed_activations)));
}

INLINE Ints dot_codes(Ints partial, Ints codes, Ints activations) {
  return in_order((Ints)_mm512_add_epi16((__m512i)partial, _mm512_maddubs_epi16((__m512i)codes, (__m512i)activations)));
}

}  // namespace

extern const Isa kAvx512 = make_isa("avx512");

}  // namespace hloserve
