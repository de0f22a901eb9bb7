// AVX-512 with AMX, as on Intel's servers since Sapphire Rapids.
//
// The two sets differ in quantised weights. `amx` multiplies them in 8 bits, and `amx_bf16` converts them to bfloat16
// first, which is much faster for a prompt and slower for a few tokens. A token's result must not depend on its batch, so
// one process cannot use both.
#include "amx_bfloat16_tiles.h"
#include "amx_byte_tiles.h"
#include "bfloat16_tiles.h"

namespace hloserve {
namespace {

constexpr int64_t kTileSlabBytes = 1280 << 10;  // These processors have 2 MB of second-level cache.

template <Rounding ForQuantised>
Intake intake_of_tiles(Format format) {
  if (format == Format::kFloat32) return intake(format);
  const Rounding for_floats = format == Format::kFloat16 ? Rounding::kTwoBfloat16 : Rounding::kBfloat16;
  return {is_quantised(format) ? ForQuantised : for_floats, kMaxGroup, kTileSlabBytes};
}

template <Rounding ForQuantised>
void multiply_in_tiles(const Product& product) {
  with_format(product.format, [&](auto format) {
    constexpr Format F = decltype(format)::value;
    if constexpr (F == Format::kBfloat16) {
      return multiply_bfloat16_in_tiles<StoredBfloat16>(product);
    } else if constexpr (F == Format::kFloat16) {
      return multiply_bfloat16_in_tiles<SplitFloat16>(product);
    } else if constexpr (is_quantised(F) && ForQuantised == Rounding::kBfloat16) {
      return multiply_bfloat16_in_tiles<Dequantised<F>>(product);
    } else if constexpr (is_quantised(F) && layout_of(F).subscales < 2) {  // With two scales in a block, tiles are slower.
      if (product.tokens >= kLeastByteTokens) return multiply_bytes_in_tiles<HeldBlock<F>>(product);
    }
    kAvx512Vnni.multiply(product);
  });
}

template <Rounding ForQuantised>
Isa with_tiles(const char* name) {
  Isa isa = kAvx512Vnni;
  isa.name = name;
  isa.intake = intake_of_tiles<ForQuantised>;
  isa.multiply = multiply_in_tiles<ForQuantised>;
  isa.round_to_bfloat16 = round_to_bfloat16;
  return isa;
}

}  // namespace

Isa amx() { return with_tiles<Rounding::kBytes>("amx"); }
Isa amx_bf16() { return with_tiles<Rounding::kBfloat16>("amx_bf16"); }

}  // namespace hloserve
