// The inner loops of a product with quantised weights, for any vector width.
//
// A block of weights is unpacked once, and the tokens stream past it. Its integer sums are exact, and they are scaled and
// added in the order of the blocks. So any way of making them gives the same bits.
#pragma once

#include "isa.h"
#include "prefetch.h"
#include "vectors.h"

namespace hloserve {
namespace {

// Of the codes that go into dot_bytes.
constexpr uint32_t zero_point_of(Format format) { return layout_of(format).bits == 8 ? kByteZeroPoint : layout_of(format).zero_point; }

// How a block's scale is chosen: the largest lane of `magnitudes`, over the block's pairs of vectors, gets kLargestCode.
struct FinestSteps {
  static constexpr float kLargestCode = 127;

  static INLINE Ints magnitudes(Floats a, Floats b) { return larger((Ints)a & 0x7fffffff, (Ints)b & 0x7fffffff); }
};

template <typename Steps>
INLINE void quantise_in(Layout layout, uint32_t zero_point, const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride) {
  // In two passes, because one long chain of dependent instructions for each block would leave the processor idle.
  for (int64_t block = 0; block < blocks; ++block) {
    __builtin_prefetch(out + block * out_stride, 1);  // Other cores have read it, and must give it up.
    Ints magnitude{};  // Compared as integers, a NaN is the largest of all, and so it reaches the output.
    UNROLL for (int i = 0; i < kBlock; i += 2 * kLanes) {
      const float* pair = x + block * kBlock + i;
      magnitude = larger(magnitude, Steps::magnitudes(load<Floats>(pair), load<Floats>(pair + kLanes)));
    }
    save(&out[block * out_stride].scale, largest_lane<int32_t>(magnitude));
  }
  for (int64_t block = 0; block < blocks; ++block, x += kBlock, out += out_stride) {
    const float largest = out->scale, inverse = Steps::kLargestCode / (largest > 1e-30f ? largest : 1e-30f);
    Words halves[2] = {};
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Ints codes = nearest_integer(load<Floats>(x + i) * inverse);
      halves[2 * i / kBlock] += (Words)codes;
      save(out->codes + i, narrow_int8(codes));
    }
    const uint32_t sum = sum_lanes<uint32_t>(halves[0] + halves[1]);
    const uint32_t second = layout.subscales == 2 ? sum_lanes<uint32_t>(halves[1]) : 0;
    out->scale = largest * (1.0f / Steps::kLargestCode);
    out->total = out->scale * static_cast<int32_t>(sum);
    out->starts[0] = static_cast<int32_t>(load<uint32_t>(&kRounder) - (sum - second) * zero_point);
    out->starts[1] = static_cast<int32_t>(load<uint32_t>(&kRounder) - second * zero_point);
  }
}

void quantise(Format format, const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride) {
  quantise_in<FinestSteps>(layout_of(format), zero_point_of(format), x, blocks, out, out_stride);
}

// Integer dot products times their weights' scales. A sum starts from the bits of kRounder, less what the weights' zero
// point adds, and so it ends as the float kRounder + dot. A scale times kRounder is exact, so one fused multiply-add
// both converts the sum and scales it.
INLINE Floats scale_dots(Ints dots, Floats scales) {
#if defined(__FMA__) || defined(__ARM_FEATURE_DOTPROD)
  return multiply_add((Floats)dots, scales, scales * -kRounder);
#else
  return ((Floats)dots - kRounder) * scales;
#endif
}

// Columns 4 * quad to 4 * quad + 3 of a vector of rows, a byte each.
template <int Bits, uint32_t ByteZeroPoint>
INLINE Ints unpack_quad(const uint8_t* codes, int quad) {
  const auto plane = [codes](int index) { return load<Words>(codes + 4 * kPanel * index); };
  if constexpr (Bits == 8) return (Ints)(plane(quad) ^ ByteZeroPoint * 0x01010101u);
  const Words low = plane(quad / 2) >> (quad % 2 * 4) & 0x0f0f0f0f;
  if constexpr (Bits == 4) return (Ints)low;
  const int bit = quad * (Bits - 4), shift = bit % 8;
  const Words high = shift < 4 ? plane(4 + bit / 8) << (4 - shift) : plane(4 + bit / 8) >> (shift - 4);
  return (Ints)(low | (high & (Bits == 5 ? 0x10101010 : 0x30303030)));
}

// Some rows of one block of a quantised matrix, unpacked into registers, or with few of those into the first-level cache.
template <Format F, uint32_t ByteZeroPoint = kByteZeroPoint>
struct HeldBlock {
  static constexpr Format kFormat = F;
  static constexpr Layout kLayout = layout_of(F);
  static constexpr int kParts = kLayout.subscales == 2 ? 2 : 1;  // Runs of columns with a scale of their own.
  static constexpr int kQuads = kBlock / 4 / kParts;             // In a part.
  static constexpr int kTokens = kHeldTokens / kParts;           // That go through it at once.

  Ints codes[kParts][kQuads][kHeldVectors];
  Floats scales[kParts][kHeldVectors], minimums[kHeldVectors];

  INLINE HeldBlock(const uint8_t* panel, uint64_t block, int row) {
    const uint8_t* tile = panel + block / kLayout.blocks * tile_bytes(F);
    const int index = block % kLayout.blocks;
    UNROLL for (int v = 0; v < kHeldVectors; ++v, row += kLanes) {
      // The scales, and the minimums after them, are a float16 for each row and then their 8-bit factors.
      const auto factor = [=](const uint8_t* header, int part) {
        const Floats whole = widen_float16(load<Halves>(header + 2 * row));
        if constexpr (kLayout.subscales == 0) return whole;
        return whole * __builtin_convertvector(widen_int8(header + (2 + index * kParts + part) * kPanel + row), Floats);
      };
      UNROLL for (int part = 0; part < kParts; ++part) {
        scales[part][v] = factor(tile, part);
        UNROLL for (int i = 0; i < kQuads; ++i) {
          codes[part][i][v] = unpack_quad<kLayout.bits, ByteZeroPoint>(tile + header_bytes(F) + index * block_bytes(F) + 4 * row, part * kQuads + i);
        }
      }
      if constexpr (kLayout.has_minimums) minimums[v] = -factor(tile + header_bytes(F) / 2, 0);
    }
  }

  static INLINE Ints start(const QuantisedBlock& x, int part) {
    return zero_point_of(F) ? splat(x.starts[part]) : (Ints)splat(kRounder);  // A constant saves a load.
  }

  template <int Tokens>
  INLINE void dot(const QuantisedBlock* x, int part, Ints (&dots)[Tokens][kHeldVectors]) const {
#ifdef SUMS_IN_SHORTS
    if constexpr (kLayout.bits < 8) {
      constexpr int kQuadsInShorts = 128 >> kLayout.bits;  // Times 2 * 127 * (2^bits - 1), this stays below 2^15.
      UNROLL for (int first = 0; first < kQuads; first += kQuadsInShorts) {
        Ints partial[Tokens][kHeldVectors] = {};
        add_quads<dot_codes>(x, part, first, kQuadsInShorts, partial);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          UNROLL for (int v = 0; v < kHeldVectors; ++v) dots[t][v] = (first ? dots[t][v] : start(x[t], part)) + add_pairs(partial[t][v]);
        }
      }
      return;
    }
#endif
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int v = 0; v < kHeldVectors; ++v) dots[t][v] = start(x[t], part);
    }
    add_quads<dot_bytes>(x, part, 0, kQuads, dots);
  }

  template <Ints Dot(Ints, Ints, Ints), int Tokens>
  INLINE void add_quads(const QuantisedBlock* x, int part, int first, int count, Ints (&sums)[Tokens][kHeldVectors]) const {
    UNROLL for (int i = first; i < first + count; ++i) {
      Ints weights[kHeldVectors];
      UNROLL for (int v = 0; v < kHeldVectors; ++v) weights[v] = pinned(codes[part][i][v]);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Ints activations = splat(load<int32_t>(x[t].codes + 4 * (part * kQuads + i)));
        UNROLL for (int v = 0; v < kHeldVectors; ++v) sums[t][v] = Dot(sums[t][v], weights[v], activations);
      }
    }
  }

  // Adds one part of one token's product to a vector of its sums.
  INLINE void accumulate(Ints dots, const QuantisedBlock& x, int part, int v, float* sums) const {
    Floats sum = multiply_add(scale_dots(dots, scales[part][v]), splat(x.scale), load<Floats>(sums));
    if constexpr (kLayout.has_minimums) sum = multiply_add(minimums[v], splat(x.total), sum);
    save(sums, sum);
  }
};

template <int Tokens, typename Block, typename Token>
INLINE void add_tokens(const Block& held, const Token* __restrict x, float* __restrict sums) {
  UNROLL for (int part = 0; part < Block::kParts; ++part) {
    Ints dots[Tokens][kHeldVectors];
    held.dot(x, part, dots);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int v = 0; v < kHeldVectors; ++v) held.accumulate(dots[t][v], x[t], part, v, sums + t * kPanel + v * kLanes);
    }
  }
}

// Adds the products of a held block and `count` tokens to their sums, [count][kPanel].
template <typename Block, unsigned Tokens = Block::kTokens, typename Token>
INLINE void add_block(const Block& held, const Token* x, unsigned count, float* sums) {
  _Pragma("GCC unroll 1") for (; count >= Tokens; count -= Tokens, x += Tokens, sums += Tokens * kPanel) {
    keep_in_memory(held);
    add_tokens<Tokens>(held, x, sums);
  }
  if constexpr (Tokens > 1) add_block<Block, Tokens == 2 ? 1 : (Tokens - 1) / 2 * 2>(held, x, count, sums);  // 6, 4, 2, 1
}

// Calls add(held, x, count, sums), which does what add_block does, for each Block of the panel.
template <typename Block, typename Add>
INLINE void for_each_block(const Product& product, Add add) {
  constexpr int kBytes = tile_bytes(Block::kFormat) / Block::kLayout.blocks * kHeldVectors * kLanes / kPanel;
  const int tokens = product.tokens;
  const auto* x = static_cast<const QuantisedBlock*>(product.activations);
  const uint8_t *panel = product.panel, *reached = panel;
  Streams streams(panel);
  float* out = product.out;
  for (int i = 0; i < tokens * kPanel; i += kLanes) save(out + i, Floats{});
  for (uint64_t block = 0, blocks = product.tiles * Block::kLayout.blocks; block < blocks; ++block, x += tokens) {
    _Pragma("GCC unroll 1") for (int row = 0; row < kPanel; row += kHeldVectors * kLanes) {
      streams.follow(reached += kBytes);
      add(Block(panel, block, row), x, tokens, out + row);
    }
  }
}

template <typename Block>
OWN_FUNCTION void multiply_quantised(const Product& product) {
  if (product.tokens == 1) {  // Each weight is then used as soon as it is unpacked.
    return for_each_block<Block>(product, [](const Block& held, const QuantisedBlock* x, int, float* sums) __attribute__((always_inline)) {
      add_tokens<1>(held, x, sums);
    });
  }
  for_each_block<Block>(product, [](const Block& held, const QuantisedBlock* x, int count, float* sums) __attribute__((always_inline)) {
    add_block(held, x, count, sums);
  });
}

}  // namespace
}  // namespace hloserve
