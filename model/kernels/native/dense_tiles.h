// The inner loops of a product of many rows with a strip of weights, for any vector width.
//
// A lane is an output, and the rows are read where they lie. Each output is summed in the same order however many
// rows go with it, which keeps results independent of the batch.
#pragma once

#include "row_tiles.h"

namespace hloserve {
namespace {

constexpr int kTileRows = 6, kTileColumns = kTileVectors * kLanes;
constexpr int kLineFloats = 16;

template <int Count>
struct Constant {
  static constexpr int value = Count;
};

// Calls body(Constant<count>), for a count from 1 to Most.
template <int Most, typename Body>
INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// Calls body(first, size) for groups of nearly equal size. A last group of one row would leave the processor idle.
template <typename Body>
INLINE void in_groups(int64_t count, Body body) {
  const int64_t groups = (count + kTileRows - 1) / kTileRows, size = groups ? count / groups : 0, longer = count - size * groups;
  for (int64_t group = 0, first = 0; group < groups; first += size + (group++ < longer)) body(first, size + (group < longer));
}

// Fetches what is needed next a few lines at a time, since all at once would stall the arithmetic.
struct Prefetcher {
  const uint8_t *next, *end;  // Of the weights, which go to the second-level cache.
  int64_t lines;              // For each call.
  const float *const *next_row, *const *end_row;  // Rows of a strip that the epilogue is about to read or write.

  INLINE void fetch_weights() {
    for (int64_t line = 0; line < lines && next < end; ++line, next += 64) __builtin_prefetch(next, 0, 2);
  }

  INLINE void fetch_row() {
    if (next_row == end_row) return;
    UNROLL for (int i = 0; i < kStrip; i += kLineFloats) __builtin_prefetch(*next_row + i);
    ++next_row;
  }
};

template <int Rows, int Vectors>
OWN_FUNCTION void multiply_float_tile(const StripProduct& product, int64_t first, int column, Prefetcher& prefetcher) {
  constexpr int kUnrolled = 4;
  Floats sums[Rows][Vectors] = {};
  const float* weights = reinterpret_cast<const float*>(product.weights) + column;
  Prefetcher ahead = prefetcher;
  for (const Stretch *stretch = product.stretches, *end = stretch + product.stretch_count; stretch < end; ++stretch) {
    const float* x[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const float*>(product.rows[first + r] + stretch->offset);
    const auto add_inputs = [&](auto count) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < count.value; ++i, weights += kStrip) {
        Floats w[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load<Floats>(weights + v * kLanes);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats value = splat(x[r][i]);
          UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = add_product(w[v], value, sums[r][v]);
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) x[r] += count.value;
    };
    int64_t left = stretch->length;
    for (; left >= kLineFloats; left -= kLineFloats) {
      ahead.fetch_weights();
      _Pragma("GCC unroll 1") for (int turn = 0; turn < kLineFloats / kUnrolled; ++turn) {
        ahead.fetch_row();
        add_inputs(Constant<kUnrolled>{});
      }
    }
    _Pragma("GCC unroll 1") for (; left > 0; --left) add_inputs(Constant<1>{});
  }
  prefetcher = ahead;
  float* out = product.sums + first * kStrip + column;
  if (!product.is_first) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += load<Floats>(out + r * kStrip + v * kLanes);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) save(out + r * kStrip + v * kLanes, sums[r][v]);
  }
}

// Adds one block's product to the sums, [Rows][kStrip]. The integer sums fill the registers, so those stay in the first-level cache.
template <int Rows, int Vectors>
INLINE void add_byte_block(const uint8_t* tile, int64_t column, const ByteBlock* const* x, float* sums) {
  const uint8_t* quads = tile + 2 * kStrip + 4 * column;
  const auto weights = [&quads](int quad, int v) __attribute__((always_inline)) {  // The codes are stored plus 128.
    return (Ints)(load<Words>(quads + 4 * (quad * kStrip + v * kLanes)) ^ (128 - kStripZeroPoint) * 0x01010101u);
  };
  const auto codes = [=](int r, int quad) __attribute__((always_inline)) { return splat(load<int32_t>(x[r]->codes + 4 * quad)); };
  Ints dots[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = splat(x[r]->start);
  }
#ifdef BYTES_IN_SHORTS
  constexpr int kApart = kLanes / 4;  // The quads that `magnitudes` has made room for.
  UNROLL for (int quad = 0; quad < kByteBlock / 4; ++quad) {
    if (quad / kApart % 2) continue;
    keep_in_memory(*tile);
    Ints first[Vectors], second[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) first[v] = pinned(weights(quad, v)), second[v] = pinned(weights(quad + kApart, v));
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Ints four = dot_codes(dot_codes(Ints{}, first[v], codes(r, quad)), second[v], codes(r, quad + kApart));
        dots[r][v] = pinned(dots[r][v] + add_pairs(four));
      }
    }
  }
#else
  UNROLL for (int quad = 0; quad < kByteBlock / 4; ++quad) {
    Ints w[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) w[v] = weights(quad, v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = dot_bytes(dots[r][v], w[v], codes(r, quad));
    }
  }
#endif
  UNROLL for (int v = 0; v < Vectors; ++v) {
    // A float16 times kRounder is exact, so one multiply-add both converts a sum and scales it.
    const Floats scales = widen_float16(load<Halves>(tile + 2 * (column + v * kLanes))), excess = scales * -kRounder;
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* sum = sums + r * kStrip + v * kLanes;
      save(sum, multiply_add(multiply_add((Floats)dots[r][v], scales, excess), splat(x[r]->scale), load<Floats>(sum)));
    }
  }
}

// Takes the whole width of the strip through each block, since the sums are in memory anyway.
template <int Rows, int Vectors>
OWN_FUNCTION void multiply_byte_rows(const StripProduct& product, int64_t first, Prefetcher& prefetcher) {
  float* out = product.sums + first * kStrip;
  const int width = product.width;
  for (int i = 0; product.is_first && i < Rows * kStrip; i += kLanes) save(out + i, Floats{});
  const uint8_t* tile = product.weights;
  const uint8_t* const* rows = product.rows + first;
  Prefetcher ahead = prefetcher;
  for (const Stretch *stretch = product.stretches, *end = stretch + product.stretch_count; stretch < end; ++stretch) {
    const int64_t last = stretch->offset + stretch->length * sizeof(ByteBlock);
    for (int64_t offset = stretch->offset; offset < last; offset += sizeof(ByteBlock), tile += kByteTile) {
      ahead.fetch_weights();
      ahead.fetch_row();
      ahead.fetch_row();
      const ByteBlock* x[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) {
        x[r] = reinterpret_cast<const ByteBlock*>(rows[r] + offset);
        __builtin_prefetch(rows[Rows + r] + offset);
      }
#ifdef BYTES_IN_SHORTS
      constexpr int kAtOnce = Rows > 3 ? (Rows + 1) / 2 : Rows;  // Two quads of weights take the registers of the others.
#else
      constexpr int kAtOnce = Rows;
#endif
      _Pragma("GCC unroll 1") for (int64_t column = 0; column < width; column += Vectors * kLanes) {
        add_byte_block<kAtOnce, Vectors>(tile, column, x, out + column);
        if constexpr (Rows > kAtOnce) add_byte_block<Rows - kAtOnce, Vectors>(tile, column, x + kAtOnce, out + kAtOnce * kStrip + column);
      }
    }
  }
  prefetcher = ahead;
}

// Lists where the epilogue of these rows will read and write, and returns the end of the list.
INLINE const float** list_epilogue_rows(const StripProduct& product, int64_t first, int64_t size, const float** list) {
  const Epilogue& e = *product.epilogue;
  const float* other = e.addend ? e.addend : e.residual ? e.residual : e.factor;
  for (int64_t r = 0, start = (product.row + first) * e.columns + product.column; r < size; ++r, start += e.columns) {
    if (other) *list++ = other + start;
    *list++ = e.out + start;
  }
  return list;
}

template <bool InBytes>
void multiply_strip(const StripProduct& product) {
  int64_t calls = 0;  // Of the prefetcher.
  for (int64_t i = 0; i < product.stretch_count; ++i) calls += product.stretches[i].length / (InBytes ? 1 : kLineFloats);
  const int passes = InBytes ? 1 : (product.width + kTileColumns - 1) / kTileColumns;  // Through the inputs.
  calls *= (product.count + kTileRows - 1) / kTileRows * passes;
  Prefetcher prefetcher{product.prefetch, product.prefetch + product.prefetch_bytes, calls ? product.prefetch_bytes / 64 / calls + 1 : 0};
  in_groups(product.count, [&](int64_t first, int64_t size) {
    const float* epilogue_rows[2 * kTileRows];
    prefetcher.next_row = epilogue_rows;
    prefetcher.end_row = product.epilogue ? list_epilogue_rows(product, first, size, epilogue_rows) : epilogue_rows;
    for (int column = 0; column < passes * kTileColumns; column += kTileColumns) {
      with_constant<kTileRows>(size, [&](auto rows) {
        with_constant<kTileVectors / 2>((product.width - column + 2 * kLanes - 1) / (2 * kLanes), [&](auto pairs) {
          constexpr int kRows = decltype(rows)::value, kVectors = 2 * decltype(pairs)::value;
          if constexpr (InBytes) multiply_byte_rows<kRows, kVectors>(product, first, prefetcher);
          else multiply_float_tile<kRows, kVectors>(product, first, column, prefetcher);
        });
      });
    }
    if (!product.epilogue) return;
    finish(*product.epilogue, product.sums + first * kStrip, kStrip, size, product.width, product.row + first, product.column);
  });
}

// The entries of `table` that the low `Bits` of the codes name. A table of fewer than 16 repeats itself.
template <int Bits>
INLINE Floats look_up(const float* table, Words codes) {
#ifndef __clang__
  if constexpr (1 << Bits <= kLanes) return __builtin_shuffle(load<Floats>(table), codes);
  if constexpr (1 << Bits == 2 * kLanes) return __builtin_shuffle(load<Floats>(table), load<Floats>(table + kLanes), codes);
#endif
  Floats entries;
  UNROLL for (int i = 0; i < kLanes; ++i) entries[i] = table[codes[i] & ((1 << Bits) - 1)];
  return entries;
}

// Writes whole words of codes, so also up to 31 inputs before `out` and after its end.
template <int Bits, bool HasTable>
OWN_FUNCTION void decode_codes(const StoredStrip& strip, int64_t first, int64_t inputs, float* out) {
  constexpr int kInWord = 32 / Bits, kEntries = Bits > 4 ? 1 << Bits : 16;
  for (int column = 0; column < kStrip; column += kLanes) {
    alignas(64) float table[kEntries];  // A copy, which the stores cannot alias.
    if constexpr (HasTable) __builtin_memcpy(table, strip.tables + column / kTableOutputs * kEntries, sizeof table);
    for (int64_t word = first / kInWord; word * kInWord < first + inputs; ++word) {
      const Words codes = load<Words>(strip.data + 4 * (word * kStrip + column));
      UNROLL for (int i = 0; i < kInWord; ++i) {
        float* to = out + (word * kInWord + i - first) * kStrip + column;
        if constexpr (HasTable) save(to, look_up<Bits>(table, codes >> i * Bits));
        else save(to, __builtin_convertvector((Ints)(codes << (24 - 8 * i)) >> 24, Floats));
      }
    }
  }
  for (int64_t i = 0; (strip.scales || strip.zeros) && i < inputs;) {
    const int64_t block = (first + i) / strip.block, limit = (block + 1) * strip.block - first, end = limit < inputs ? limit : inputs;
    for (int column = 0; column < kStrip; column += kLanes) {
      const Floats zero = strip.zeros ? load<Floats>(strip.zeros + block * kStrip + column) : Floats{};
      const Floats scale = strip.scales ? load<Floats>(strip.scales + block * kStrip + column) : splat(1.0f);
      for (int64_t j = i * kStrip + column; j < end * kStrip; j += kStrip) save(out + j, (load<Floats>(out + j) - zero) * scale);
    }
    i = end;
  }
}

template <int Half>
INLINE Floats interleave(Floats a, Floats b) {
  Floats mixed;
#ifdef __clang__
  UNROLL for (int i = 0; i < kLanes; ++i) mixed[i] = (i % 2 ? b : a)[Half * kLanes / 2 + i / 2];
#else
  Ints order{};
  UNROLL for (int i = 0; i < kLanes; ++i) order[i] = i % 2 * kLanes + Half * kLanes / 2 + i / 2;
  mixed = __builtin_shuffle(a, b, order);
#endif
  return mixed;
}

// Interleaving the two halves, once for each bit of an index, transposes a square.
INLINE void transpose(Floats (&square)[kLanes]) {
  UNROLL for (int size = 1; size < kLanes; size *= 2) {
    Floats next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = interleave<1>(square[i], square[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// From float32 [outputs][inputs]. It writes whole squares, so also up to 15 inputs after the end of `out`.
OWN_FUNCTION void decode_by_output(const StoredStrip& strip, int64_t first, int64_t inputs, float* out) {
  const float* data = reinterpret_cast<const float*>(strip.data) + first;
  for (int column = 0; column < kStrip; column += kLanes) {
    for (int64_t input = 0; input < inputs; input += kLanes) {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = column + i < strip.width ? load_some(data + (column + i) * strip.block + input, inputs - input) : Floats{};
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) save(out + (input + i) * kStrip + column, square[i]);
    }
  }
}

// From float32 [inputs][outputs].
void decode_by_input(const StoredStrip& strip, int64_t first, int64_t inputs, float* out) {
  constexpr int kAhead = 16;  // The processor does not foresee steps as long as these.
  const float* row = reinterpret_cast<const float*>(strip.data) + first * strip.block;
  for (int64_t input = 0; input < inputs; ++input, row += strip.block, out += kStrip) {
    UNROLL for (int i = 0; i < kStrip; i += kLineFloats) __builtin_prefetch(row + kAhead * strip.block + i);
    UNROLL for (int i = 0; i < kStrip; i += kLanes) save(out + i, load_some(row + i, strip.width - i));
  }
}

void decode(const StoredStrip& strip, int64_t first, int64_t inputs, float* out) {
  if (strip.storage == Storage::kByOutput) return decode_by_output(strip, first, inputs, out);
  if (strip.storage == Storage::kByInput) return decode_by_input(strip, first, inputs, out);
  if (strip.storage == Storage::kCodes) {
    if (!strip.tables) return decode_codes<8, false>(strip, first, inputs, out);
    const auto chosen = strip.bits == 1 ? decode_codes<1, true> : strip.bits == 2 ? decode_codes<2, true>
                      : strip.bits == 4 ? decode_codes<4, true> : decode_codes<8, true>;
    return chosen(strip, first, inputs, out);
  }
  const uint8_t* from = strip.data + 2 * first * kStrip;
  if (strip.storage == Storage::kBfloat16) {
    for (int64_t i = 0; i < inputs * kStrip; i += kLanes) save(out + i, widen_bfloat16(load<Halves>(from + 2 * i)));
  } else {
    for (int64_t i = 0; i < inputs * kStrip; i += kLanes) save(out + i, widen_float16(load<Halves>(from + 2 * i)));
  }
}

}  // namespace
}  // namespace hloserve
