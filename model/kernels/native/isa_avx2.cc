// AVX2 without VNNI. The dot products go through 16 bits.
constexpr unsigned kByteZeroPoint = 0;
#define SUMS_IN_SHORTS

#include "avx2.h"
#include "coarse_tiles.h"
#include "paired_tiles.h"

namespace hloserve {
namespace {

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

constexpr Isa with_faster_bytes(Isa isa) {
  isa.quantise = quantise_for_pairs;
  isa.multiply = multiply_with_pairs;
  isa.quantise_coarsely = quantise_coarsely;
  isa.multiply_coarsely = multiply_coarsely;
  return isa;
}

}  // namespace

extern const Isa kAvx2 = with_faster_bytes(make_isa("avx2"));

}  // namespace hloserve
