// A product of many rows in float32, which are read where they lie. A task takes its slab through a few columns at a time.
#include "job.h"

namespace hloserve {
namespace {

constexpr int64_t kSlabBytes = 512 << 10, kLeastSlabRows = 200, kMostSlabRows = 256;
constexpr int64_t kLeastSharedRows = 12;  // A slab is not cut below this for the threads' sake.
constexpr int64_t kShrunkTogether = 4;    // Tokens that share a pass over an adapter.

// The stretches of a row, in floats, cut into parts of so many columns.
struct Parts {
  std::vector<Stretch> stretches;
  std::vector<int64_t> starts;  // The index of each part's first stretch, and then their number.

  Parts(const Input& input, int64_t columns) {
    int64_t done = 0;
    for (const Stretch& tokens : input.stretches) {
      for (int64_t offset = tokens.offset * input.width, end = offset + tokens.length * input.width; offset < end;) {
        if (done % columns == 0) starts.push_back(stretches.size());
        const int64_t length = std::min(end - offset, columns - done % columns);
        stretches.push_back({offset, length});
        offset += length, done += length;
      }
    }
    starts.push_back(stretches.size());
  }
};

// A slab stays in the second-level cache while the panels go by.
int64_t slabs_that_fit(int64_t rows, int64_t columns) {
  return ceil_div(rows, std::clamp<int64_t>(kSlabBytes / (columns * sizeof(float)), kLeastSlabRows, kMostSlabRows));
}

// At least `slabs`, and enough to share out evenly.
int64_t even_slabs(int threads, int64_t slabs, int64_t rows, int64_t tasks_in_slab) {
  const auto is_uneven = [=](int64_t tasks) { return ceil_div(tasks, threads) * threads * 16 > tasks * 17; };
  while (is_uneven(slabs * tasks_in_slab) && rows / (slabs + 1) >= kLeastSharedRows) ++slabs;
  return slabs;
}

// Where each row starts, once the tokens have been through their norm and their adapters.
std::vector<const float*> locate_rows(const Job& job, int64_t rows) {
  const Input& input = job.input;
  thread_local Scratch scratch;
  float* normed = !input.has_norm() ? nullptr : input.normed ? input.normed : scratch.get<float>(input.tokens * input.width);
  if (normed) for_each_row(job.threads, input.tokens, input.width, [&](int64_t token) { job.read_token(token, input.width, normed); });
  parallel_for(job.threads, job.has_adapters() ? ceil_div(input.tokens, kShrunkTogether) : 0, [&](int64_t task) {
    job.shrink(task * kShrunkTogether, std::min(input.tokens, (task + 1) * kShrunkTogether));
  });
  std::vector<const float*> starts(rows);
  for (int64_t row = 0; row < rows; ++row) starts[row] = (normed ? normed : input.x) + input.start_of(row) * input.width;
  return starts;
}

bool is_packed_float32(const Matrix& matrix) { return matrix.storage == Storage::kPacked && matrix.format == Format::kFloat32; }

// A long part saves trips of the sums through memory. But AVX-512 multiplies so quickly that, unless there are very many
// rows, it would wait for weights that are widened into the second-level cache. A short part fits in the first.
int64_t columns_in_part(const Isa& isa, const Matrix& matrix, int64_t rows) {
  constexpr int64_t kLong = 384, kShort = 64, kVeryManyRows = 96, kWideLanes = 16;
  return isa.lanes >= kWideLanes && !is_packed_float32(matrix) && rows < kVeryManyRows ? kShort : kLong;
}

void multiply_slab(const Job& job, const Layer& layer, Panels panels, const Run& slab, const float* const* rows, const Parts& parts,
                   int64_t part_columns) {
  const Matrix& matrix = layer.matrix;
  const Epilogue epilogue = epilogue_of(layer, slab.expert);
  const int64_t panel = slab.expert * matrix.panels + panels.first, column_bytes = matrix.panel_bytes / (ceil_div(matrix.columns, kBlock) * kBlock);
  const uint8_t* pair = matrix.data + panel * matrix.panel_bytes;
  note_weights(pair);
  thread_local Scratch scratch;
  float *widened = scratch.get<float>((part_columns + slab.count) * kPair), *sums = widened + part_columns * kPair;

  RowsProduct product{rows + slab.first, slab.count, nullptr, 0, widened, part_columns * kPanel, width_of(matrix, panels), sums};
  product.row = slab.first, product.column = panels.first * kPanel;
  for (int64_t part = 0, first = 0; first < matrix.columns; ++part, first += part_columns) {
    if (is_packed_float32(matrix)) {
      product.weights = reinterpret_cast<const float*>(pair) + first * kPanel;
      product.panel_stride = matrix.panel_bytes / sizeof(float);
    } else {
      job.isa.widen(matrix, {panel, panels.count}, first, std::min(part_columns, matrix.columns - first), widened, product.panel_stride);
    }
    const int64_t following = first + part_columns, next = following < matrix.columns ? following : 0;
    product.next = next_weights(pair, matrix.panel_bytes, following * column_bytes, std::min(part_columns, matrix.columns - next) * column_bytes);
    product.stretches = &parts.stretches[parts.starts[part]];
    product.stretch_count = parts.starts[part + 1] - parts.starts[part];
    product.is_first = !part;
    if (!next && !layer.low_rank) product.epilogue = &epilogue;
    job.isa.multiply_rows(product);
  }
  if (layer.low_rank) job.finish(layer, panels, slab, sums, kPair);
}

}  // namespace

void multiply_in_place(const Job& job, const std::vector<Run>& runs) {
  const Matrix& matrix = job.layers->matrix;
  Schedule schedule(job.panels(), 2);
  for (const Run& run : runs) {
    const int64_t slabs = slabs_that_fit(run.count, matrix.columns);
    if (threads_own_rows(job.threads, matrix, runs)) schedule.add_own_slabs(job.threads, run, slabs, 1);
    else schedule.add_slabs(run, even_slabs(job.threads, slabs, run.count, schedule.tasks_in_slab() * runs.size()), 1);
  }
  const int64_t part_columns = columns_in_part(job.isa, matrix, schedule.slabs().front().count);
  const Parts parts(job.input, part_columns);
  const std::vector<const float*> rows = locate_rows(job, runs.back().end());
  schedule.run(job.threads, [&](size_t chain, Panels panels, const Run& slab) {
    for (size_t i = 0; i < job.chained; ++i) multiply_slab(job, job.layers[chain * job.chained + i], panels, slab, rows.data(), parts, part_columns);
  });
}

}  // namespace hloserve
