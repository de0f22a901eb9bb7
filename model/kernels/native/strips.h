// A product of many rows with packed weights, over threads: what a dense layer and a convolution are both built from.
#pragma once

#include <vector>

#include "dense_isa.h"

namespace hloserve {

// A matrix as model/weights/strips.py packs it.
struct StripMatrix {
  StoredStrip first;  // Strip 0, which the others follow.
  int64_t outputs, inputs;

  int64_t strips() const { return (outputs + kStrip - 1) / kStrip; }
  int64_t table_floats() const { return kStrip / kTableOutputs * (first.bits > 4 ? 256 : 16); }  // These three are of a strip.
  int64_t scale_floats() const { return (inputs + first.block - 1) / first.block * kStrip; }
  int64_t bytes() const { return bytes_before(first.storage == Storage::kCodes ? inputs + 32 / first.bits - 1 : inputs); }
  bool is_packed() const { return first.storage < Storage::kByOutput; }
  int64_t bytes_before(int64_t input) const;
  StoredStrip strip(int64_t index) const;
};

// Where the rows of a product lie. All have the same stretches, of floats, or of ByteBlocks for a matrix in q8_0.
struct RowSet {
  std::vector<const uint8_t*> starts;
  std::vector<Stretch> stretches;
};

void multiply_rows(const DenseIsa& isa, int threads, RowSet rows, const StripMatrix& matrix, const Epilogue& epilogue);

}  // namespace hloserve
