// A product with quantised weights in 8-bit integers on AMX. It gives the same bits as the vector loops.
//
// Every block has scales of its own, so its sums must leave the tiles for the vector unit. That, and not AMX, bounds it.
#pragma once

#include "amx.h"

namespace hloserve {
namespace {

constexpr int kLeastByteTokens = 24;  // For fewer, the vector loops are faster.

// A tile's sums are slow to arrive in memory, so they are scaled a whole block later, while AMX makes the next ones.
template <typename Block>
OWN_FUNCTION void multiply_bytes_in_tiles(const Product& product) {
  const int tokens = product.tokens, rest = tokens % kTileTokens, whole = tokens - rest;
  configure(kTileTokens, rest, kBlock);
  alignas(kLine) Ints codes[Block::kQuads][kHeldVectors], dots[kMaxGroup][kHeldVectors];
  Block previous(product.panel, 0, 0);
  const QuantisedBlock* previous_x = nullptr;
  float* const sums = product.out;

  const auto scale_previous = [&](int first, int count) __attribute__((always_inline)) {
    if (!previous_x) return;
    UNROLL for (int t = first; t < first + count; ++t) {
      const QuantisedBlock x = previous_x[t];  // A copy, which the stores cannot alias.
      UNROLL for (int v = 0; v < kHeldVectors; ++v) {
        previous.accumulate(dots[t][v] + Block::start(x, 0), x, 0, v, sums + t * kPanel + v * kLanes);
      }
    }
  };
  for_each_block<Block>(product, [&](const Block& held, const QuantisedBlock* x, int, float*) __attribute__((always_inline)) {
    UNROLL for (int quad = 0; quad < Block::kQuads; ++quad) {
      UNROLL for (int v = 0; v < kHeldVectors; ++v) codes[quad][v] = held.codes[0][quad][v];
    }
    finish_writes(codes);
    _tile_loadd(6, &codes[0][0], kPlane);
    _tile_loadd(7, &codes[0][1], kPlane);
    for (int first = 0; first < whole; first += kTileTokens) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_loadd(4, x[first].codes, sizeof(QuantisedBlock));
      _tile_dpbsud(0, 4, 6);
      _tile_dpbsud(1, 4, 7);
      scale_previous(first, kTileTokens);
      _tile_stored(0, &dots[first][0], kPlane);
      _tile_stored(1, &dots[first][1], kPlane);
    }
    if (rest) {
      _tile_zero(2);
      _tile_zero(3);
      _tile_loadd(5, x[whole].codes, sizeof(QuantisedBlock));
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
      scale_previous(whole, rest);
      _tile_stored(2, &dots[whole][0], kPlane);
      _tile_stored(3, &dots[whole][1], kPlane);
    }
    UNROLL for (int v = 0; v < kHeldVectors; ++v) {
      previous.scales[0][v] = held.scales[0][v];
      if constexpr (Block::kLayout.has_minimums) previous.minimums[v] = held.minimums[v];
    }
    previous_x = x;
  });
  scale_previous(0, tokens);
  _tile_release();
}

}  // namespace
}  // namespace hloserve
