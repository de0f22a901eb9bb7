// AVX-512 with VNNI and the dot product of bfloat16 pairs, as on AMD's Zen 4 and later.
#define ONE_STREAM

#include "avx512_vnni.h"
#include "bfloat16_tiles.h"
#include "paired_code_tiles.h"

namespace hloserve {
namespace {

INLINE Floats dot_pairs(Floats sum, Ints weights, Ints activations) {
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)activations);
}

}  // namespace

Isa avx512_bf16() {
  Isa isa = kAvx512Vnni;
  isa.name = "avx512_bf16";
  isa.quantise = quantise_for_paired_codes;
  isa.multiply = [](const Product& product) {
    if (product.format == Format::kBfloat16) return multiply_floats<Bfloat16Pairs<dot_pairs>>(product);
    // Intel's cores, which get this set where AMX is hidden from them, have no spare pipes. The bits are the same.
    __builtin_cpu_is("amd") ? multiply_with_paired_codes(product) : kAvx512Vnni.multiply(product);
  };
  isa.round_to_bfloat16 = round_to_bfloat16;
  isa.intake = intake_of_pairs;
  return isa;
}

}  // namespace hloserve
