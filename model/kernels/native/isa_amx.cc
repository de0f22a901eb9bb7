// AVX-512 with AMX, as on Intel's servers since Sapphire Rapids.
#include "amx_bfloat16_tiles.h"
#include "amx_byte_tiles.h"
#include "bfloat16_tiles.h"

namespace hloserve {
namespace {

constexpr int64_t kTileSlabBytes = 1280 << 10;  // These processors have 2 MB of second-level cache.

Intake intake_of_tiles(Format format) {
  if (format == Format::kFloat32) return intake(format);
  const Rounding for_floats = format == Format::kFloat16 ? Rounding::kTwoBfloat16 : Rounding::kBfloat16;
  return {is_quantised(format) ? Rounding::kBytes : for_floats, kMaxGroup, kTileSlabBytes};
}

void multiply_in_tiles(const Product& product) {
  with_format(product.format, [&](auto format) {
    constexpr Format F = decltype(format)::value;
    if constexpr (F == Format::kBfloat16) {
      return multiply_bfloat16_in_tiles<StoredBfloat16>(product);
    } else if constexpr (F == Format::kFloat16) {
      return multiply_bfloat16_in_tiles<SplitFloat16>(product);
    } else if constexpr (is_quantised(F) && layout_of(F).subscales < 2) {  // With two scales in a block, tiles are slower.
      if (product.tokens >= kLeastByteTokens) return multiply_bytes_in_tiles<HeldBlock<F>>(product);
    }
    kAvx512Vnni.multiply(product);
  });
}

}  // namespace

Isa amx() {
  Isa isa = kAvx512Vnni;
  isa.name = "amx";
  isa.intake = intake_of_tiles;
  isa.multiply = multiply_in_tiles;
  isa.round_to_bfloat16 = round_to_bfloat16;
  return isa;
}

}  // namespace hloserve
