#include "strips.h"

#include <algorithm>

#include "scratch.h"
#include "threads.h"

namespace hloserve {
namespace {

constexpr int64_t kPartFloats = 256, kPartBytes = 1024;  // Inputs that a slab's rows go through together.
constexpr int64_t kSlabBytes = 512 << 10, kSlabRows = 256, kLeastSlabRows = 200;
constexpr int64_t kDecodeMargin = 32;  // Inputs that decoding may write before and after those that it is asked for.

// Stretches whose weights fit in the cache together.
struct Part {
  int64_t first_stretch, stretches, first_input, inputs;
};

// Cuts the stretches where a part ends. `unit` is the inputs in one item of a stretch.
std::vector<Part> cut_into_parts(std::vector<Stretch>& stretches, int64_t most, int64_t unit, int64_t item_bytes) {
  std::vector<Stretch> pieces;
  std::vector<Part> parts{{0, 0, 0, 0}};
  for (Stretch stretch : stretches) {
    while (stretch.length) {
      const int64_t length = std::min(stretch.length, most / unit);
      if (const Part last = parts.back(); last.inputs + length * unit > most + most / 4) {
        parts.push_back({last.first_stretch + last.stretches, 0, last.first_input + last.inputs, 0});
      }
      pieces.push_back({stretch.offset, length});
      ++parts.back().stretches, parts.back().inputs += length * unit;
      stretch = {stretch.offset + length * item_bytes, stretch.length - length};
    }
  }
  stretches = std::move(pieces);
  return parts;
}

// A slab's rows stay in the second-level cache while the strips go by, and there are enough to share out evenly.
int64_t count_slabs(int threads, int64_t rows, int64_t row_bytes, int64_t strips) {
  int64_t slabs = ceil_div(rows, std::clamp(kSlabBytes / row_bytes, kLeastSlabRows, kSlabRows));
  const auto is_uneven = [=](int64_t tasks) { return ceil_div(tasks, threads) * threads * 16 > tasks * 17; };
  while (is_uneven(slabs * strips) && rows / (slabs + 1) >= 12) ++slabs;
  return slabs;
}

}  // namespace

int64_t StripMatrix::bytes_before(int64_t input) const {
  if (!is_packed()) return 0;  // No part of it lies in one piece, to be prefetched.
  if (first.storage == Storage::kQ8_0) return input / kByteBlock * kByteTile;
  if (first.storage == Storage::kCodes) return input / (32 / first.bits) * 4 * kStrip;
  return input * kStrip * (first.storage == Storage::kFloat32 ? 4 : 2);
}

StoredStrip StripMatrix::strip(int64_t index) const {
  StoredStrip strip = first;
  strip.width = static_cast<int>(std::min<int64_t>(kStrip, outputs - index * kStrip));
  strip.data += index * (is_packed() ? bytes() : 4 * kStrip * (first.storage == Storage::kByOutput ? inputs : 1));
  if (strip.tables) strip.tables += index * table_floats();
  if (strip.scales) strip.scales += index * scale_floats();
  if (strip.zeros) strip.zeros += index * scale_floats();
  return strip;
}

void multiply_rows(const DenseIsa& isa, int threads, RowSet rows, const StripMatrix& matrix, const Epilogue& epilogue) {
  const int64_t count = rows.starts.size(), strips = matrix.strips();
  if (!count) return;
  const Storage storage = matrix.first.storage;
  const bool in_bytes = storage == Storage::kQ8_0;
  const std::vector<Part> parts = in_bytes ? cut_into_parts(rows.stretches, kPartBytes, kByteBlock, sizeof(ByteBlock))
                                           : cut_into_parts(rows.stretches, kPartFloats, 1, sizeof(float));
  const int64_t slabs = count_slabs(threads, count, matrix.inputs * (in_bytes ? 1 : 4), strips);
  rows.starts.resize(count + kStrip, rows.starts.back());

  parallel_for(threads, slabs * strips, [&](int64_t task) {
    const int64_t slab = task / strips, index = task % strips, row = count * slab / slabs, size = count * (slab + 1) / slabs - row;
    const StoredStrip strip = matrix.strip(index);
    thread_local Scratch scratch;
    float* sums = scratch.get<float>((size + 2 * kPartFloats + 2 * kDecodeMargin) * kStrip);
    float* decoded = sums + (size + kDecodeMargin) * kStrip;
    for (const Part& part : parts) {
      const uint8_t* weights = strip.data + matrix.bytes_before(part.first_input);
      if (!in_bytes && storage != Storage::kFloat32) {
        isa.decode(strip, part.first_input, part.inputs, decoded);
        weights = reinterpret_cast<const uint8_t*>(decoded);
      }
      const bool is_last = &part == &parts.back();
      const Part& next = is_last ? parts.front() : (&part)[1];
      const uint8_t* ahead = is_last ? matrix.first.data + (index + 1) % strips * matrix.bytes() : strip.data + matrix.bytes_before(next.first_input);
      (in_bytes ? isa.multiply_bytes : isa.multiply_floats)(
          {rows.starts.data() + row, size, rows.stretches.data() + part.first_stretch, part.stretches, weights, strip.width, sums,
           &part == &parts.front(), is_last ? &epilogue : nullptr, row, index * kStrip, ahead, matrix.bytes_before(next.inputs)});
    }
  });
}

}  // namespace hloserve
