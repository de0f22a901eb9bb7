// What every product on AMX has in common. One instruction multiplies 16 tokens by 16 rows, and the packed layouts are
// already those that it asks of its second operand.
//
// The intrinsics take only literal numbers for the eight tile registers: 0 to 3 hold sums, 4 and 5 activations, and 6 and 7
// the two halves of a panel.
#pragma once

#include "avx512_vnni.h"

namespace hloserve {
namespace {

constexpr int kTileTokens = 16;
constexpr int kPlane = 4 * kPanel;  // Bytes from one quad or pair of columns to the next, and from one token's sums to the next.
static_assert(kPanelVectors == 2 && kHeldVectors == 2);

// GCC does not know that loading a tile or a configuration reads memory.
INLINE void finish_writes(const void* written) { asm volatile("" : : "r"(written) : "memory"); }

// Shapes the registers for `first` tokens, `second` more, and `depth` bytes of each, and fills them with zeros. Other code
// on the same thread may shape them otherwise, so every product does this.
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
  finish_writes(&config);
  _tile_loadconfig(&config);
  finish_writes(&config);
}

}  // namespace
}  // namespace hloserve
