// What the two ways of running a product share. products.cc chooses between them.
#pragma once

#include "products.h"

namespace hloserve {

// An input, and layers that all take it in the same form.
struct Job {
  const Isa& isa;
  int threads;
  Intake intake;
  const Input& input;
  const Layer* layers;
  size_t layer_count;
  size_t chained;  // So many layers in a row go through each task in turn, since each reads the outputs of the one before.

  // Those of each chain of layers, for a Schedule.
  std::vector<int64_t> panels() const;
  bool has_adapters() const;

  // A token after its norm, followed by zeros up to `padded`.
  // The norm's result is written to `normed` if that is given. The pointer is good until this thread's next call.
  const float* read_token(int64_t token, int64_t padded, float* normed) const;

  // Takes a few tokens through the first factors of their adapters.
  void shrink(int64_t first, int64_t end) const;

  // Adds the adapters' products to the sums of these rows, and applies the epilogue.
  void finish(const Layer&, Panels, const Run& rows, float* sums, int64_t stride) const;
};

inline Epilogue epilogue_of(const Layer& layer, int64_t expert) {
  Epilogue epilogue = layer.epilogue;
  if (epilogue.bias) epilogue.bias += expert * layer.matrix.rows;
  return epilogue;
}

// The outputs that exist in these panels.
inline int width_of(const Matrix& matrix, Panels panels) {
  return static_cast<int>(std::min<int64_t>(panels.count * kPanel, matrix.rows - panels.first * kPanel));
}

// For a few rows, and for any number that must be rounded: copies them into groups, past which the weights stream as they are.
void multiply_in_groups(const Job&, const std::vector<Run>&);

// For many rows in float32: reads them where they lie, and widens the weights a part at a time if they are not float32.
void multiply_in_place(const Job&, const std::vector<Run>&);

}  // namespace hloserve
