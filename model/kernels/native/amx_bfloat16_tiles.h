// A product in bfloat16 on AMX, whose sums stay in the tiles. Weights in float16 are converted on the way.
//
// It takes a single token too: no vector instruction rounds as AMX does, and a result must not depend on its batch.
#pragma once

#include "amx.h"

namespace hloserve {
namespace {

typedef Ints PairBlock[kBlock / 2][kPanelVectors];  // A block of bfloat16 weights. A lane holds two columns of one row.

// Two columns as a pair of bfloat16, rounded toward zero.
INLINE Ints pair_of(Floats even, Floats odd) {
  const __m512i upper_halves = _mm512_broadcast_i32x4(_mm_setr_epi32(0x0302, 0x0706, 0x0b0a, 0x0f0e));
  return (Ints)_mm512_mask_shuffle_epi8((__m512i)odd, 0x3333333333333333, (__m512i)even, upper_halves);
}

// Weights to prefetch a few at a time, since all at once would fill the queue and stall the arithmetic.
struct Lines {
  const uint8_t *next, *end;

  INLINE void fetch(int most) {
    UNROLL for (int i = 0; i < most; ++i) {
      if (next < end) __builtin_prefetch(next), next += kLine;
    }
  }
};

// Each of the next two gives a block as the sum of `kTerms` PairBlocks, which it writes to `room` if it must.
struct StoredBfloat16 {
  static constexpr int kTerms = 1;

  static INLINE const PairBlock* block(const uint8_t* panel, uint64_t index, PairBlock*, Lines ahead) {
    ahead.fetch(sizeof(PairBlock) / kLine);
    return reinterpret_cast<const PairBlock*>(panel) + index;
  }
};

// A float16 has 11 significant bits, so it is exactly the sum of two bfloat16.
struct SplitFloat16 {
  static constexpr int kTerms = 2;

  static INLINE const PairBlock* block(const uint8_t* panel, uint64_t index, PairBlock* room, Lines ahead) {
    const uint8_t* tile = panel + index * tile_bytes(Format::kFloat16);
    const auto remainder = [](Floats x) { return x - (Floats)((Words)x & 0xffff0000); };
    UNROLL for (int pair = 0; pair < kBlock / 2; ++pair) {
      ahead.fetch(2);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats even = WidenedFloats<Format::kFloat16>::weights(tile, 2 * pair, v * kLanes);
        const Floats odd = WidenedFloats<Format::kFloat16>::weights(tile, 2 * pair + 1, v * kLanes);
        room[0][pair][v] = pair_of(even, odd);
        room[1][pair][v] = pair_of(remainder(even), remainder(odd));
      }
    }
    return room;
  }
};

// The sums of up to 32 tokens, in the tile registers.
template <int Terms>
struct TileSums {
  static constexpr int kTokenStride = Terms * kBlock;  // Of the activations, which have as many terms as the weights.

  bool has_second;  // More than 16 tokens.

  INLINE void add(const PairBlock* weights, const uint16_t* x) const {
    load_activations(x);
    load_weights(weights[0]);
    multiply();
    if constexpr (Terms == 2) {  // The product of the two small terms is too small to matter.
      load_weights(weights[1]);
      multiply();
      load_activations(x + kBlock);
      load_weights(weights[0]);
      multiply();
    }
  }

  INLINE void load_activations(const uint16_t* x) const {  // With a hint that keeps them from evicting the weights.
    _tile_stream_loadd(4, x, kTokenStride * sizeof(uint16_t));
    if (has_second) _tile_stream_loadd(5, x + kTileTokens * kTokenStride, kTokenStride * sizeof(uint16_t));
  }

  static INLINE void load_weights(const PairBlock& weights) {
    _tile_loadd(6, &weights[0][0], kPlane);
    _tile_loadd(7, &weights[0][1], kPlane);
  }

  INLINE void multiply() const {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    if (!has_second) return;
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }

  INLINE void load(const float* sums) const {
    _tile_loadd(0, sums, kPlane);
    _tile_loadd(1, sums + kLanes, kPlane);
    if (!has_second) return;
    _tile_loadd(2, sums + kTileTokens * kPanel, kPlane);
    _tile_loadd(3, sums + kTileTokens * kPanel + kLanes, kPlane);
  }

  INLINE void store(float* sums) const {
    _tile_stored(0, sums, kPlane);
    _tile_stored(1, sums + kLanes, kPlane);
    if (!has_second) return;
    _tile_stored(2, sums + kTileTokens * kPanel, kPlane);
    _tile_stored(3, sums + kTileTokens * kPanel + kLanes, kPlane);
  }
};

// The latest few blocks of a panel, ready for AMX in the first-level cache.
template <typename Weights>
struct ReadyBlocks {
  static constexpr int kCount = 8 / Weights::kTerms;

  alignas(kLine) PairBlock room[kCount][Weights::kTerms];
  const PairBlock* blocks[kCount];

  INLINE void prepare(const Product& product, uint64_t index) {
    Lines ahead{product.prefetch + index * product.prefetch_bytes, product.prefetch + (index + 1) * product.prefetch_bytes};
    blocks[index % kCount] = Weights::block(product.panel, index, room[index % kCount], ahead);
    finish_writes(room);
  }

  INLINE const PairBlock* operator[](uint64_t index) const { return blocks[index % kCount]; }
};

// For up to 32 tokens. A tile cannot be loaded until the stores to it are done, so the conversion runs ahead.
template <typename Weights>
OWN_FUNCTION void multiply_few_in_tiles(const Product& product, int64_t blocks) {
  constexpr int kLead = 2;
  const int tokens = product.tokens, second = tokens > kTileTokens ? tokens - kTileTokens : 0;
  configure(tokens - second, second, kBlock * sizeof(uint16_t));
  const TileSums<Weights::kTerms> sums{second > 0};
  const auto* x = static_cast<const uint16_t*>(product.activations);
  ReadyBlocks<Weights> ready;
  for (int64_t block = -kLead; block < blocks; ++block) {
    if (block + kLead < blocks) ready.prepare(product, block + kLead);
    if (block >= 0) sums.add(ready[block], x + block * tokens * sums.kTokenStride);
  }
  sums.store(product.out);
  _tile_release();
}

// For more, which go through the ready blocks in passes of 32. The last pass replaces each block once it has used it.
template <typename Weights>
OWN_FUNCTION void multiply_many_in_tiles(const Product& product, int64_t blocks) {
  constexpr int kPass = 2 * kTileTokens, kReady = ReadyBlocks<Weights>::kCount;
  const int tokens = product.tokens;
  configure(kTileTokens, kTileTokens, kBlock * sizeof(uint16_t));
  const auto* x = static_cast<const uint16_t*>(product.activations);
  alignas(kLine) float kept[kMaxGroup * kPanel];
  for (int i = 0; i < (tokens + kTileTokens - 1) / kTileTokens * kTileTokens * kPanel; i += kLanes) save(kept + i, Floats{});
  finish_writes(kept);
  ReadyBlocks<Weights> ready;
  for (int64_t block = 0; block < kReady && block < blocks; ++block) ready.prepare(product, block);
  for (int64_t begin = 0; begin < blocks; begin += kReady) {
    const int64_t end = begin + kReady < blocks ? begin + kReady : blocks;
    for (int pass = 0; pass < tokens; pass += kPass) {
      const TileSums<Weights::kTerms> sums{tokens - pass > kTileTokens};
      // To fill its tiles, the last pass repeats some tokens of the one before it.
      const bool is_last = pass + kPass >= tokens;
      const int first = !is_last ? pass : tokens - (sums.has_second ? kPass : kTileTokens);
      sums.load(kept + pass * kPanel);
      for (int64_t block = begin; block < end; ++block) {
        sums.add(ready[block], x + (block * tokens + first) * sums.kTokenStride);
        if (is_last && block + kReady < blocks) ready.prepare(product, block + kReady);
      }
      sums.store(end < blocks ? kept + pass * kPanel : product.out + first * kPanel);
    }
  }
  _tile_release();
}

template <typename Weights>
void multiply_bfloat16_in_tiles(const Product& product) {
  (product.tokens <= 2 * kTileTokens ? multiply_few_in_tiles<Weights> : multiply_many_in_tiles<Weights>)(product, product.tiles);
}

}  // namespace
}  // namespace hloserve
