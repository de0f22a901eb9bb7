// What the drivers ask of an instruction set. Every function here runs on one thread.
#pragma once

#include <cstdint>

#include "flash.h"
#include "recurrence.h"
#include "formats.h"
#include "rows.h"

namespace hloserve {

constexpr int kPage = 16;  // Cache slots in a page.
constexpr int kLine = 64;
constexpr int kMaxGroup = 96;     // Tokens in a product.
constexpr int kMaxQueries = 6;    // Rows in a QueryGroup.
constexpr int kLookahead = 4096;  // Bytes by which weights are fetched ahead of their use. Past the end, that is harmless.
constexpr int kPatchPoints = 16;  // In the 4x4 patch of a Winograd convolution.

// One token's activations in one block, rounded to 8 bits.
struct QuantisedBlock {
  int8_t codes[kBlock];
  float scale;
  float total;         // Of the rounded activations, for formats that subtract a minimum.
  int32_t starts[2];   // Of the integer sums, one for each weight scale. See scale_dots.
};

// The form in which a product takes its activations. kTwoBfloat16 has a block in bfloat16, and then what that left out.
// kCoarseBytes is described in coarse_tiles.h.
enum class Rounding { kNone, kBytes, kCoarseBytes, kBfloat16, kTwoBfloat16 };

// The bytes of a core's second-level cache that activations may take. The weights go through the rest.
int64_t most_of_cache();

// How an instruction set takes the activations for weights of some format.
struct Intake {
  Rounding rounding;
  int group;                             // The most tokens in a Product.
  int64_t slab_bytes = most_of_cache();  // Of activations, that stay in the second-level cache while the weights go by.
  int many_tokens = 0;                   // From so many on, tokens that are not rounded make a RowsProduct.
};

// The bytes of one token's activations in one block.
static constexpr int rounded_block_bytes(Rounding rounding) {
  if (rounding == Rounding::kBytes || rounding == Rounding::kCoarseBytes) return sizeof(QuantisedBlock);
  return kBlock * (rounding == Rounding::kBfloat16 ? 2 : 4);
}

// One panel times a group of tokens.
struct Product {
  Format format;
  const uint8_t* panel;
  int64_t tiles;
  const void* activations;  // [blocks][tokens], rounded as the Intake says
  int tokens;
  const uint8_t* prefetch;  // For products in floats: weights that come next, fetched `prefetch_bytes` for each block.
  int64_t prefetch_bytes;
  float* out;  // [tokens][kPanel]
  bool is_only_group = false;  // If so, the panel comes from memory, and goes by once.
};

// A part of a row that lies in one piece, `offset` from the row's start.
struct Stretch {
  int64_t offset, length;
};

// Weights that are needed next: so many bytes of each of two panels, which lie `panel_bytes` apart.
struct NextWeights {
  const uint8_t* start;
  int64_t bytes, panel_bytes;
};

// Those from `offset` on in the pair of panels at `pair`, or at its end the first of the next pair.
static constexpr NextWeights next_weights(const uint8_t* pair, int64_t panel_bytes, int64_t offset, int64_t bytes) {
  return {pair + (offset < panel_bytes ? offset : 2 * panel_bytes), bytes, panel_bytes};
}

// What a Product's epilogue will touch: its first token's place in the output and in any other tensor, and the floats in a row.
struct NextRows {
  const float* starts[2];
  int64_t stride;
};

// Many rows of floats, read where they lie, times some columns of one or two panels of float32.
struct RowsProduct {
  const float* const* rows;
  int64_t count;
  const Stretch* stretches;  // Of each row, in floats. Together they meet these columns.
  int64_t stretch_count;
  const float* weights;  // [panels][columns][kPanel],
  int64_t panel_stride;  // with so many floats from one panel to the next.
  int width;             // The outputs that exist.
  float* sums;           // [count][kPair] and aligned, carried from one range of columns to the next.
  bool is_first;         // If so, the sums start from 0.
  NextWeights next;
  const Epilogue* epilogue = nullptr;  // If given, the sums are finished,
  int64_t row = 0, column = 0;         // and the first goes to this place.
};

enum class CacheType : int32_t { kFloat32, kFloat16, kQ8_0 };

// One KV head's pages for one sequence. A page of floats holds keys [width][kPage], then values [kPage][width].
// One of q8_0 holds the keys' codes [width / 4][kPage][4], the values' codes [kPage][width], and then the float16
// scales of each, [width / kBlock][kPage].
struct HeadPages {
  uint8_t* base;
  const int32_t* table;
  int64_t page_stride;  // In bytes.
  int head_dim;
  int width;  // head_dim, rounded up to whole vectors, or for q8_0 to whole blocks.
  CacheType type;
};

// What a query makes of one segment of its context. The weighted sum of the values, float[width], follows it in memory.
struct alignas(kLine) Partial {
  float peak;   // The largest score,
  float total;  // and the sum of the weights, each exp(score - peak).
};

// The Partials' worth of memory that one takes with its values.
static constexpr int partial_stride(int width) { return 1 + width * sizeof(float) / sizeof(Partial); }

// Queries that read the same KV head of the same sequence, and the segment of it that starts at the table's first page.
struct QueryGroup {
  int rows;
  int lengths[kMaxQueries];  // Where the slots that each row sees end, in rising order.
  int slots;               // That the table has, in this segment and after it. They may be prefetched.
  const void* queries;     // Rotated and scaled: float [rows][width], or for q8_0 QuantisedBlock [blocks][rows].
  float* scores;           // [rows][score_stride], scratch
  int64_t score_stride;
  Partial* out;        // The first row's,
  int64_t out_stride;  // and the Partials from there to the next row's.
  int window = 0;      // If not 0, a row sees only this many slots before its end.
  float cap = 0;       // If not 0, the soft cap on the scores.
  // If set, it is called after that with `changer`, for the scores of each row.
  void (*change)(const void* changer, int row, float* scores, int count) = nullptr;
  const void* changer = nullptr;
};

// Rows of one of an adapter's two matrices, in bfloat16 if narrow and otherwise in float32.
struct Factors {
  const uint8_t* data;
  int64_t rank;
  bool is_narrow;
};

// Some tokens times an adapter's first matrix.
struct Shrinking {
  Factors down;
  const float* x;  // [tokens][columns]
  int64_t tokens, columns;
  float* out;  // [tokens][out_stride]
  int64_t out_stride;
};

struct Isa {
  const char* name;
  int lanes;
  int query_group;  // How many fit in the registers at once.
  Intake (*intake)(Format);
  void (*quantise)(Format, const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride);
  void (*multiply)(const Product&);
  void (*multiply_rows)(const RowsProduct&);
  // Writes some columns of each panel as float32 [columns][kPanel], `stride` apart. It starts at a block, and may fill its last.
  void (*widen)(const Matrix&, Panels, int64_t first, int64_t columns, float* out, int64_t stride);
  void (*map_row)(const RowMap&, const float* x, int64_t count, float* out);
  // Writes `width` outputs of each row, from (row, column) on, given their sums.
  void (*finish)(const Epilogue&, const float* sums, int64_t stride, int64_t rows, int64_t width, int64_t row, int64_t column);
  void (*sum_window)(const WindowSum&);
  void (*transform_patch)(const float* const* pixels, int64_t channels, float* out);  // To [kPatchPoints][channels].
  void (*transform_sums)(const float* sums, int64_t stride, float* out);  // From [kPatchPoints][stride] to [2][2][kPair].
  void (*attend_block)(const AttentionBlock&);
  // Multiplies `count` floats by `scale`, and each adjacent pair of them by a complex number too.
  void (*rotate)(const float* x, const float* rotation, int count, float scale, float* out);
  void (*store)(const HeadPages&, int position, const float* key, const float* value);
  void (*attend)(const HeadPages&, const QueryGroup&);
  void (*merge)(const Partial* segments, int count, int width, float* out);          // A query's result.
  void (*shrink)(const Shrinking&);
  // Adds up * shrunk to one panel's products, for each of some tokens.
  void (*expand)(const Factors& up, const float* shrunk, int64_t shrunk_stride, int64_t tokens, float* products, int64_t stride);
  void (*recur)(const HeadToken&);
  // Set if an Intake asks for it. A stride counts elements of `out`.
  void (*round_to_bfloat16)(Rounding, const float* x, int64_t blocks, uint16_t* out, int64_t out_stride) = nullptr;
  // These two are set if q8_0 is faster with Rounding::kCoarseBytes.
  void (*quantise_coarsely)(const float* x, int64_t blocks, QuantisedBlock* out, int64_t out_stride) = nullptr;
  void (*multiply_coarsely)(const Product&, const NextRows&) = nullptr;
};

// Writes one token's blocks, in the form that the Intake names, among those of a group of `tokens`.
void round_activations(const Isa&, Format, Rounding, const float* x, int64_t blocks, uint8_t* out, int tokens);

// Each is in a file of its own, which is compiled for it. A function adds some instructions to another set, and may itself
// be called only on a processor that has them.
extern const Isa kAvx512Vnni, kAvx512, kAvxVnni, kAvx2, kNeon, kPortable;
Isa amx(), avx512_bf16(), neon_bf16(), neon_i8mm();

// The instruction sets that this processor runs, the preferred first; null past the last.
const Isa* supported_isa(int index);

}  // namespace hloserve
