// AVX-512 with AMX, as on Intel's servers since Sapphire Rapids. One instruction multiplies 16 tokens by 16 rows.
//
// The packed layouts are already those that AMX asks of its second operand. The intrinsics take only literal numbers for
// the eight tile registers: 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 the two halves of a panel.
#include "avx512_vnni.h"
#include "bfloat16_tiles.h"

namespace hloserve {
namespace {

constexpr int kTileTokens = 16;
constexpr int kPlane = 4 * kPanel;  // Bytes from one quad or pair of columns to the next, and from one token's sums to the next.

// GCC does not know that loading a tile or a configuration reads memory.
INLINE void finish_writes() { asm volatile("" : : : "memory"); }

// Shapes the registers for `first` tokens, `second` more, and `depth` bytes of each. Other code on the same thread may
// shape them otherwise, so every product does this.
void configure(int first, int second, int depth) {
  struct alignas(kLine) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  const int rows[] = {first, first, second, second, first, second, depth / 4, depth / 4};
  for (int tile = 0; tile < 8; ++tile) {
    config.rows[tile] = rows[tile];
    config.row_bytes[tile] = !rows[tile] ? 0 : tile == 4 || tile == 5 ? depth : sizeof(Ints);
  }
  asm volatile("" : : "r"(&config) : "memory");
  _tile_loadconfig(&config);
  finish_writes();
}

// What add_block does. The vector unit scales one tile's sums while AMX makes the next, and takes the tokens left over.
template <typename Block>
INLINE void add_block_in_tiles(const Block& held, const QuantisedBlock* x, int count, float* sums) {
  static_assert(kHeldVectors * kLanes == kPanel);
  const int whole = count / kTileTokens * kTileTokens;
  alignas(kLine) Ints codes[Block::kQuads][kHeldVectors], dots[kTileTokens][kHeldVectors];
  UNROLL for (int part = 0; part < Block::kParts; ++part) {
    __builtin_memcpy(codes, held.codes[part], sizeof codes);
    asm volatile("" : : "r"(codes) : "memory");
    _tile_loadd(6, &codes[0][0], kPlane);
    _tile_loadd(7, &codes[0][1], kPlane);
    for (int next = 0; next <= whole; next += kTileTokens) {
      if (next < whole) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_loadd(4, x[next].codes + 4 * Block::kQuads * part, sizeof(QuantisedBlock));
        _tile_dpbsud(0, 4, 6);
        _tile_dpbsud(1, 4, 7);
      }
      for (int i = 0, t = next - kTileTokens; next && i < kTileTokens; ++i, ++t) {
        UNROLL for (int v = 0; v < kHeldVectors; ++v) {
          held.accumulate(dots[i][v] + Block::start(x[t], part), x[t], part, v, sums + t * kPanel + v * kLanes);
        }
      }
      if (next < whole) {
        _tile_stored(0, &dots[0][0], kPlane);
        _tile_stored(1, &dots[0][1], kPlane);
      }
    }
  }
  add_block(held, x + whole, count - whole, sums + whole * kPanel);
}

template <typename Block>
OWN_FUNCTION void multiply_quantised_in_tiles(const Product& product) {
  configure(kTileTokens, 0, 4 * Block::kQuads);
  for_each_block<Block>(product, [](const Block& held, const QuantisedBlock* x, int count, float* sums) __attribute__((always_inline)) {
    add_block_in_tiles(held, x, count, sums);
  });
  _tile_release();
}

// Also for one token: no vector instruction rounds as AMX does, and a result must not depend on its batch.
OWN_FUNCTION void multiply_bfloat16_in_tiles(const Product& product) {
  const int tokens = product.tokens, second = tokens > kTileTokens ? tokens - kTileTokens : 0;
  configure(tokens - second, second, kBlock * sizeof(uint16_t));
  _tile_zero(0);
  _tile_zero(1);
  if (second) {
    _tile_zero(2);
    _tile_zero(3);
  }
  const auto* x = static_cast<const uint16_t*>(product.activations);
  const uint8_t *weights = product.panel, *prefetch = product.prefetch;
  for (int64_t tile = 0; tile < product.tiles; ++tile, weights += tile_bytes(Format::kBfloat16), x += tokens * kBlock) {
    for (const uint8_t* end = prefetch + product.prefetch_bytes; prefetch < end; prefetch += kLine) __builtin_prefetch(prefetch, 0, 2);
    _tile_loadd(4, x, kBlock * sizeof(uint16_t));
    _tile_loadd(6, weights, kPlane);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, weights + sizeof(Ints), kPlane);
    _tile_dpbf16ps(1, 4, 7);
    if (!second) continue;
    _tile_loadd(5, x + kTileTokens * kBlock, kBlock * sizeof(uint16_t));
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, product.out, kPlane);
  _tile_stored(1, product.out + kLanes, kPlane);
  if (second) {
    _tile_stored(2, product.out + kTileTokens * kPanel, kPlane);
    _tile_stored(3, product.out + kTileTokens * kPanel + kLanes, kPlane);
  }
  _tile_release();
}

void multiply_in_tiles(const Product& product) {
  if (product.format == Format::kBfloat16) return multiply_bfloat16_in_tiles(product);
  if (!is_quantised(product.format) || product.tokens < kTileTokens) return kAvx512Vnni.multiply(product);
  with_format(product.format, [&](auto format) {
    constexpr Format F = decltype(format)::value;
    if constexpr (is_quantised(F)) multiply_quantised_in_tiles<HeldBlock<F>>(product);
  });
}

}  // namespace

Isa amx() {
  Isa isa = kAvx512Vnni;
  isa.name = "amx";
  isa.multiply = multiply_in_tiles;
  isa.round_to_bfloat16 = round_to_bfloat16;
  isa.bfloat16_group = 2 * kTileTokens;
  return isa;
}

}  // namespace hloserve
