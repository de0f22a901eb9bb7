// NEON with i8mm and the dot product of bfloat16 pairs, as on Graviton 3 and later.
#include "neon.h"
#include "bfloat16_tiles.h"

namespace hloserve {
namespace {

INLINE Floats dot_pairs(Floats sum, Ints weights, Ints activations) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_s32(weights), vreinterpretq_bf16_s32(activations));
}

}  // namespace

Isa neon_bf16() {
  static const Isa base = neon_i8mm();
  Isa isa = base;
  isa.name = "neon_bf16";
  isa.multiply = [](const Product& product) {
    product.format == Format::kBfloat16 ? multiply_floats<Bfloat16Pairs<dot_pairs>>(product) : base.multiply(product);
  };
  isa.round_to_bfloat16 = round_to_bfloat16;
  isa.intake = intake_of_pairs;
  return isa;
}

}  // namespace hloserve
