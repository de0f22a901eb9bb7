// The layout of weights. model/weights/packed.py and coded.py write it, and describe it in full.
#pragma once

#include <cstdint>

namespace hloserve {

constexpr int kPanel = 32;  // Output rows that are stored interleaved.
constexpr int kPair = 2 * kPanel;  // Many rows go through two panels at once.
constexpr int kTableRows = 16;  // Output rows that share a table of codes.
constexpr int kBlock = 32;  // Columns whose activations share a scale.

// In the order of FORMATS in model/weights/formats.py.
enum class Format : int32_t { kFloat32, kBfloat16, kFloat16, kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ5_K, kQ6_K, kQ4_1, kQ5_1, kCount };

struct Layout {
  int bits;
  int zero_point = 0;
  int blocks = 1;     // In a tile.
  int subscales = 0;  // In a block: 8-bit factors of the tile's float16 scale.
  bool has_minimums = false;
};

// In the order of _STORAGES in model/kernels/calls.py. The last two are plain float32, [rows][columns] and [columns][rows].
enum class Storage : int32_t { kPacked, kCodes, kByOutput, kByInput, kCount };

// One panel of a matrix, or two adjacent ones.
struct Panels {
  int64_t first;
  int count;
};

// What a code stands for: (table[code] - zero) * scale.
struct Coding {
  int bits;
  int64_t block;                // Columns that share a scale and a zero.
  const float* tables;          // [rows / kTableRows][table_entries(bits)]. If null, a code is a signed byte.
  const float *scales, *zeros;  // [panels][columns / block][kPanel]. Either may be null.
};

// A matrix with a row for each output, or a stack of them in which each has whole panels.
struct Matrix {
  Storage storage;
  Format format;  // Float32 unless it is packed.
  const uint8_t* data;
  int64_t rows, columns;
  int64_t panels, panel_bytes;  // Of one matrix. A plain one's panels do not lie in one piece, and count 0 bytes.
  int64_t experts = 1;
  Coding coding = {};
};

namespace {

// A short table repeats itself, so that a lookup need not mask a code's neighbours off.
constexpr int table_entries(int bits) { return bits > 4 ? 1 << bits : 16; }

constexpr Layout kLayouts[] = {
    {32}, {16}, {16}, {8}, {4, 8}, {5, 16}, {4, 0, 8, 1, true}, {5, 0, 8, 1, true}, {6, 32, 8, 2},
    {4, 0, 1, 0, true}, {5, 0, 1, 0, true},
};

constexpr Layout layout_of(Format format) { return kLayouts[static_cast<int>(format)]; }
constexpr bool is_quantised(Format format) { return layout_of(format).bits <= 8; }

constexpr int header_bytes(Format format) {
  const Layout layout = layout_of(format);
  return is_quantised(format) ? kPanel * (2 + layout.blocks * layout.subscales) * (layout.has_minimums ? 2 : 1) : 0;
}

constexpr int block_bytes(Format format) { return kPanel * kBlock * layout_of(format).bits / 8; }
constexpr int tile_bytes(Format format) { return header_bytes(format) + layout_of(format).blocks * block_bytes(format); }

template <Format F>
struct FormatConstant {
  static constexpr Format value = F;
};

// Calls body(FormatConstant<format>).
template <int Code = 0, typename Body>
void with_format(Format format, const Body& body) {
  if constexpr (Format{Code} != Format::kCount) {
    format == Format{Code} ? body(FormatConstant<Format{Code}>{}) : with_format<Code + 1>(format, body);
  }
}

}  // namespace
}  // namespace hloserve
