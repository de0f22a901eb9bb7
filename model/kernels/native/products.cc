#include "products.h"

namespace hloserve {
namespace {

// Tokens go through in slabs whose activations stay in the second-level cache.
constexpr int64_t kSlabBytes = 384 << 10;
constexpr int64_t kLoneGroupLookahead = 4096;

}  // namespace

Activations::Activations(const Isa& isa, int threads, Format format, const Input& input)
    : isa_(isa),
      threads_(threads),
      format_(format),
      blocks_(ceil_div(input.columns, kBlock)),
      group_size_(is_quantised(format) ? isa.quantised_group : isa.float_group),
      block_bytes_(is_quantised(format) ? sizeof(QuantisedBlock) : kBlock * sizeof(float)),
      panel_bytes_(blocks_ / layout_of(format).blocks * tile_bytes(format)),
      lines_(ceil_div(panel_bytes_, blocks_ * kLine)) {
  thread_local Scratch scratch;
  data_ = scratch.get<uint8_t>(input.tokens * input.copies * blocks_ * block_bytes_);
  for (const Run& run : input.runs) cut_into_slabs(run);
  parallel_for(threads, ceil_div(input.tokens, group_size_), [&](int64_t task) {
    const int64_t end = std::min(input.tokens, (task + 1) * group_size_);
    for (int64_t token = task * group_size_; token < end; ++token) prepare(input, token);
  });
}

void Activations::cut_into_slabs(const Run& run) {
  const int64_t groups = ceil_div(run.count, group_size_);
  const int64_t slabs = ceil_div(groups, std::max<int64_t>(1, kSlabBytes / (group_size_ * blocks_ * block_bytes_)));
  for (int64_t slab = 0; slab < slabs; ++slab) {
    const int64_t begin = groups * slab / slabs * group_size_, end = groups * (slab + 1) / slabs * group_size_;
    slabs_.push_back({run.expert, run.first + begin, std::min(end, run.count) - begin});
  }
}

void Activations::prepare(const Input& input, int64_t token) const {
  const float* x = input.x + token * input.columns;
  if (input.norm.weight || input.columns % kBlock) {
    thread_local Scratch scratch;
    float* row = scratch.get<float>(blocks_ * kBlock);
    std::fill(std::copy_n(x, input.columns, row), row + blocks_ * kBlock, 0.0f);
    if (input.norm.weight) isa_.normalise(row, input.norm.weight, input.norm.epsilon, input.columns);
    x = row;
  }
  for (LowRank* low_rank : input.low_ranks) low_rank->shrink(isa_, token, x);
  // A token is rounded once, however many experts it goes to.
  const QuantisedBlock* rounded = nullptr;
  int rounded_stride = 0;
  for (int copy = 0; copy < input.copies; ++copy) {
    const int64_t row = input.rows ? input.rows[token * input.copies + copy] : token;
    const Run& slab = *std::partition_point(slabs_.begin(), slabs_.end(), [row](const Run& each) { return each.first + each.count <= row; });
    const int64_t index = (row - slab.first) / group_size_, first = slab.first + index * group_size_;
    const int size = size_of(slab, index);
    uint8_t* place = data_ + (first * blocks_ + row - first) * block_bytes_;
    auto* blocks = reinterpret_cast<QuantisedBlock*>(place);
    if (!is_quantised(format_)) {
      for (int64_t b = 0; b < blocks_; ++b) std::memcpy(place + b * size * block_bytes_, x + b * kBlock, kBlock * sizeof(float));
    } else if (rounded) {
      for (int64_t b = 0; b < blocks_; ++b) blocks[b * size] = rounded[b * rounded_stride];
    } else {
      isa_.quantise(format_, x, blocks_, blocks, size);
      rounded = blocks, rounded_stride = size;
    }
  }
}

void Activations::multiply(const Matrix& matrix, int64_t panel, const Group& group, float* out) const {
  const uint8_t* weights = matrix.data + (group.expert * matrix.panels() + panel) * panel_bytes_;
  // A lone group reads each weight once, and needs it only a little ahead. Prefetching past the end is harmless.
  const uint8_t* prefetch = weights + kLoneGroupLookahead;
  int64_t prefetch_bytes = lines_ * kLine;
  if (group.shares > 1) {  // Fetching the next panel evenly over the groups keeps memory and arithmetic busy together.
    const int64_t from = ceil_div(lines_ * group.share, group.shares) * kLine;
    prefetch = weights + panel_bytes_ + blocks_ * from;
    prefetch_bytes = ceil_div(lines_ * (group.share + 1), group.shares) * kLine - from;
  }
  for (int t = 0; matrix.low_rank && t < group.size; ++t) matrix.low_rank->prefetch(group.first + t, panel);
  isa_.multiply({format_, weights, matrix.tiles, data_ + group.first * blocks_ * block_bytes_, group.size, prefetch,
                 prefetch_bytes, out});
  for (int t = 0; matrix.low_rank && t < group.size; ++t) matrix.low_rank->expand(isa_, group.first + t, panel, out + t * kPanel);
  if (!matrix.bias) return;
  const int64_t width = std::min<int64_t>(kPanel, matrix.rows - panel * kPanel);
  for (int t = 0; t < group.size; ++t) {
    for (int i = 0; i < width; ++i) out[t * kPanel + i] += matrix.bias[panel * kPanel + i];
  }
}

void plain_product(const Isa& isa, int threads, const Input& input, const Matrix& matrix, float* out) {
  const Activations activations(isa, threads, matrix.format, input);
  activations.for_each(matrix.panels(), [&](int64_t panel, const Group& group) {
    alignas(kLine) float products[kMaxGroup * kPanel];
    activations.multiply(matrix, panel, group, products);
    deliver(products, out, matrix.rows, panel, group, unchanged);
  });
}

void gated_product(const Isa& isa, int threads, const Input& input, const Matrix& gate, const Matrix& up,
                   Activation activation, float* out) {
  // Each format wants the input rounded in its own way, so gates of another format take a pass of their own.
  const bool is_one_pass = gate.format == up.format;
  if (!is_one_pass) plain_product(isa, threads, input, gate, out);
  const Activations activations(isa, threads, up.format, input);
  activations.for_each(up.panels(), [&](int64_t panel, const Group& group) {
    alignas(kLine) float gates[kMaxGroup * kPanel], ups[kMaxGroup * kPanel];
    if (is_one_pass) {
      activations.multiply(gate, panel, group, gates);
    } else {
      const int64_t width = std::min<int64_t>(kPanel, up.rows - panel * kPanel);
      for (int t = 0; t < group.size; ++t) {
        const float* own = out + (group.first + t) * up.rows + panel * kPanel;
        std::fill(std::copy_n(own, width, gates + t * kPanel), gates + (t + 1) * kPanel, 0.0f);
      }
    }
    activations.multiply(up, panel, group, ups);
    isa.gate(activation, gates, ups, group.size * kPanel);
    deliver(gates, out, up.rows, panel, group, unchanged);
  });
}

}  // namespace hloserve
