// A product whose rows are first rounded as the weights' format asks, and laid out in groups as [blocks][rows].
#include <cstring>
#include <mutex>
#include <numeric>

#include "job.h"

namespace hloserve {
namespace {

// Rows go through in slabs that stay in the cache. A slab is a multiple of this many rows, which AMX takes at once, or of
// a group if that is smaller.
constexpr int64_t kSlabUnit = 16;
constexpr int64_t kMostSlabRows = 3 * kMaxGroup;  // Short rows leave room for more, but their outputs would leave the cache.
constexpr int64_t kLeastWaveRows = 64;            // That pay for a wave's reading all the weights.
// Of the rounding. Four rows' quantised blocks fill whole cache lines.
constexpr int64_t kRowsInTask = 4, kMostRowsInTask = 16, kColumnsInTask = 2048;

// The usual block is too short for a call of memcpy.
void copy_block(const uint8_t* from, int64_t bytes, uint8_t* to) {
  if (bytes == sizeof(QuantisedBlock)) std::memcpy(to, from, sizeof(QuantisedBlock));
  else std::memcpy(to, from, bytes);
}

// Gives each row of a job's input in the form that its weights take.
class Rounder {
 public:
  Rounder(const Job& job, const std::vector<Run>& runs)
      : job_(job),
        blocks_(ceil_div(job.layers->matrix.columns, kBlock)),
        block_bytes_(rounded_block_bytes(job.intake.rounding)),
        token_blocks_(ceil_div(job.input.width, kBlock)),
        tokens_in_row_(job.layers->matrix.columns / job.input.width) {
    // A token that goes to several experts, or a pixel that lies in several windows, is rounded only once.
    const Input& input = job.input;
    const int64_t rows = std::accumulate(runs.begin(), runs.end(), int64_t{0}, [](int64_t sum, const Run& run) { return sum + run.count; });
    if (rows * tokens_in_row_ <= input.tokens || (tokens_in_row_ > 1 && is_padded())) return;
    thread_local Scratch scratch;
    tokens_ = scratch.get<uint8_t>(input.tokens * token_blocks_ * block_bytes_);
    for_each_row(job.threads, input.tokens, input.width, [&](int64_t token) {
      round(read(token), token_blocks_, tokens_ + token * token_blocks_ * block_bytes_, 1);
    });
  }

  int64_t blocks() const { return blocks_; }  // In a row.
  int64_t block_bytes() const { return block_bytes_; }
  int64_t rows_in_cache() const { return job_.intake.slab_bytes / (blocks_ * block_bytes_); }

  // How many of a row's blocks one call of `write` should take. A long row is shared out, unless it is needed whole.
  int64_t blocks_in_task() const {
    const bool is_whole = tokens_ || tokens_in_row_ > 1 || job_.input.has_norm() || is_padded();
    return is_whole ? blocks_ : kColumnsInTask / kBlock;
  }

  // Writes some blocks of consecutive rows among those of a group of `size` rows.
  void write(const Run& rows, int64_t first, int64_t count, uint8_t* out, int size) const {
    if (tokens_) return copy_rounded(rows, out, size);
    for (int64_t row = rows.first; row < rows.end(); ++row, out += block_bytes_) {
      const int64_t start = job_.input.start_of(row);
      round((tokens_in_row_ > 1 ? gather(start) : read(start)) + first * kBlock, count, out, size);
    }
  }

 private:
  bool is_padded() const { return job_.input.width % kBlock; }

  const float* read(int64_t token) const { return job_.read_token(token, token_blocks_ * kBlock, job_.input.normed); }

  // A block at a time, so that it writes in order.
  void copy_rounded(const Run& rows, uint8_t* out, int size) const {
    const int64_t count = rows.count, bytes = block_bytes_, token_bytes = token_blocks_ * bytes;
    const uint8_t* starts[kMostRowsInTask];
    for (int64_t i = 0; i < count; ++i) starts[i] = tokens_ + job_.input.start_of(rows.first + i) * token_bytes;
    for (const Stretch stretch : job_.input.stretches) {
      const int64_t end = (stretch.offset + stretch.length) * token_bytes;
      for (int64_t offset = stretch.offset * token_bytes; offset < end; offset += bytes, out += size * bytes) {
        for (int64_t i = 0; i < count; ++i) copy_block(starts[i] + offset, bytes, out + i * bytes);
      }
    }
  }

  // The tokens of a window end to end, and zeros after them.
  const float* gather(int64_t start) const {
    const Input& input = job_.input;
    thread_local Scratch scratch;
    float *row = scratch.get<float>(blocks_ * kBlock), *end = row;
    for (const Stretch& stretch : input.stretches) end = std::copy_n(input.x + (start + stretch.offset) * input.width, stretch.length * input.width, end);
    std::fill(end, row + blocks_ * kBlock, 0.0f);
    return row;
  }

  void round(const float* x, int64_t count, uint8_t* out, int size) const {
    round_activations(job_.isa, job_.layers->matrix.format, job_.intake.rounding, x, count, out, size);
  }

  const Job& job_;
  int64_t blocks_, block_bytes_, token_blocks_, tokens_in_row_;
  uint8_t* tokens_ = nullptr;  // [tokens][token_blocks_], if they are rounded ahead.
};

// The fewest slabs into which each run is cut, so that every thread has enough tasks.
int64_t fewest_slabs(int threads, int64_t tasks_in_slab, int64_t runs) {
  return ceil_div(kTasksForEachThread * threads, std::max<int64_t>(1, tasks_in_slab * runs));
}

// Asks for rows that the epilogue will write, or read if they are const. They lie far apart, and would arrive one by one.
template <typename Float>
void prefetch_rows(Float* rows, int64_t columns, int64_t panel, const Run& group) {
  for (int64_t row = group.first; rows && row < group.end(); ++row) {
    for (int i = 0; i < kPanel; i += kLine / sizeof(float)) {
      __builtin_prefetch(rows + row * columns + panel * kPanel + i, !std::is_const_v<Float>, 2);
    }
  }
}

// Some runs of rows, which are rounded into one scratch and multiplied from there.
class Wave {
 public:
  Wave(const Job& job, const Rounder& rounder, const std::vector<Run>& runs)
      : job_(job),
        rounder_(rounder),
        row_bytes_(rounder.blocks() * rounder.block_bytes()),
        tiles_(job.layers->matrix.panel_bytes / tile_bytes(job.layers->matrix.format)),
        lines_(ceil_div(job.layers->matrix.panel_bytes, rounder.blocks() * kLine)),
        first_(runs.front().first),
        end_(runs.back().end()),
        has_own_rows_(threads_own_rows(job.threads, job.layers->matrix, runs)),
        schedule_(job.panels(), 1) {
    const int64_t fitting = rounder.rows_in_cache();
    group_size_ = std::min<int64_t>(std::max(fitting / kSlabUnit, int64_t{2}) * kSlabUnit, job.intake.group);
    const int64_t unit = std::min(group_size_, kSlabUnit), most_rows = std::max<int64_t>(1, std::min(fitting, kMostSlabRows) / group_size_) * group_size_;
    const int64_t fewest = fewest_slabs(job.threads, schedule_.tasks_in_slab(), runs.size());
    for (const Run& run : runs) {
      const int64_t slabs = ceil_div(run.count, most_rows);
      if (has_own_rows_) schedule_.add_own_slabs(job.threads, run, slabs, unit);
      else schedule_.add_slabs(run, std::max(slabs, std::min(fewest, ceil_div(run.count, unit))), unit);
    }
    thread_local Scratch scratch;
    data_ = scratch.get<uint8_t>((end_ - first_) * row_bytes_);
    // Spread over all the scratch, a thread's rows lie in the same part of it whatever their width, and so in its own cache.
    pitch_ = has_own_rows_ ? std::max(row_bytes_, scratch.bytes() / (end_ - first_) / kLine * kLine) : row_bytes_;
  }

  void run() const {
    if (has_own_rows_) return round_and_multiply();
    round();
    schedule_.run(job_.threads, [&](size_t chain, Panels panels, const Run& slab) { multiply_slab(chain, panels.first, slab); });
  }

 private:
  void round() const {
    const int64_t blocks = rounder_.blocks_in_task(), parts = ceil_div(rounder_.blocks(), blocks);
    const int64_t rows = end_ - first_ >= kMostRowsInTask * kTasksForEachThread * job_.threads ? kMostRowsInTask : kRowsInTask;
    parallel_for(job_.threads, ceil_div(end_ - first_, rows) * parts, [&](int64_t task) {
      const int64_t first_row = first_ + task / parts * rows, first_block = task % parts * blocks;
      round_rows(first_row, std::min(end_, first_row + rows), first_block, std::min(blocks, rounder_.blocks() - first_block));
    });
  }

  // The first task of a slab rounds it, so no thread waits for the others in between.
  void round_and_multiply() const {
    struct alignas(kLine) Once {
      std::once_flag flag;
    };
    std::vector<Once> rounded(schedule_.slabs().size());
    schedule_.run(job_.threads, [&](size_t chain, Panels panels, const Run& slab) {
      std::call_once(rounded[&slab - schedule_.slabs().data()].flag, [&] { round_rows(slab.first, slab.end(), 0, rounder_.blocks()); });
      multiply_slab(chain, panels.first, slab);
    });
  }

  // Takes a panel through all the groups of a slab in turn.
  void multiply_slab(size_t chain, int64_t panel, const Run& slab) const {
    const int64_t size = group_size_of(slab), groups = ceil_div(slab.count, size);
    for (int64_t index = 0; index < groups; ++index) {
      const Run group = group_of(slab, size, index);
      for (size_t i = 0; i < job_.chained; ++i) multiply_group(job_.layers[chain * job_.chained + i], panel, group, index, groups);
    }
  }

  // A group that fits in the registers is slow if it has few rows, so those of a slab are made equal.
  int64_t group_size_of(const Run& slab) const {
    return group_size_ < kSlabUnit && slab.count > group_size_ ? ceil_div(slab.count, ceil_div(slab.count, group_size_)) : group_size_;
  }

  static Run group_of(const Run& slab, int64_t size, int64_t index) {
    return {slab.expert, slab.first + index * size, std::min(size, slab.count - index * size)};
  }

  uint8_t* data_of(const Run& group) const { return data_ + (group.first - first_) * pitch_; }

  // Rounds some blocks of the rows from `row` to `end`.
  void round_rows(int64_t row, int64_t end, int64_t first_block, int64_t blocks) const {
    const std::vector<Run>& slabs = schedule_.slabs();
    while (row < end) {
      const Run& slab = *std::partition_point(slabs.begin(), slabs.end(), [row](const Run& each) { return each.end() <= row; });
      if (row < slab.first) {  // The rows before it are multiplied in place.
        row = slab.first;
        continue;
      }
      const int64_t size = group_size_of(slab);
      const Run group = group_of(slab, size, (row - slab.first) / size);
      const Run rows{slab.expert, row, std::min({end, group.end(), row + kMostRowsInTask}) - row};
      uint8_t* place = data_of(group) + (first_block * group.count + row - group.first) * rounder_.block_bytes();
      rounder_.write(rows, first_block, blocks, place, static_cast<int>(group.count));
      if (!first_block) job_.shrink(rows.first, rows.end());
      row = rows.end();
    }
  }

  // The group is the one at `index` of so many in its slab.
  void multiply_group(const Layer& layer, int64_t panel, const Run& group, int64_t index, int64_t groups) const {
    const Matrix& matrix = layer.matrix;
    const Epilogue& epilogue = layer.epilogue;
    const uint8_t* weights = matrix.data + (group.expert * matrix.panels + panel) * matrix.panel_bytes;
    note_weights(weights);
    // A lone group reads each weight once, and needs it only a little ahead.
    const uint8_t* prefetch = weights + kLookahead;
    int64_t prefetch_bytes = lines_ * kLine;
    if (groups > 1) {  // Fetching the next panel evenly over the groups keeps memory and arithmetic busy together.
      const int64_t from = ceil_div(lines_ * index, groups) * kLine;
      prefetch = weights + matrix.panel_bytes + rounder_.blocks() * from;
      prefetch_bytes = ceil_div(lines_ * (index + 1), groups) * kLine - from;
    }
    if (layer.low_rank) layer.low_rank->prefetch(group.first, group.end(), panel);

    alignas(kLine) float sums[kMaxGroup * kPanel];
    const Product product{matrix.format, weights, tiles_, data_of(group), static_cast<int>(group.count), prefetch, prefetch_bytes,
                          sums, groups == 1};
    const float* other = other_tensor(epilogue);
    if (job_.intake.rounding == Rounding::kCoarseBytes) {
      const int64_t start = group.first * matrix.rows + panel * kPanel;
      job_.isa.multiply_coarsely(product, {{epilogue.out + start, other ? other + start : nullptr}, matrix.rows});
    } else {
      if (other != epilogue.out) {  // A gate finds its rows in the cache.
        prefetch_rows(epilogue.out, matrix.rows, panel, group);
        prefetch_rows(other, matrix.rows, panel, group);
      }
      job_.isa.multiply(product);
    }
    job_.finish(layer, {panel, 1}, group, sums, kPanel);
  }

  const Job job_;  // A copy, so that another thread has one cache line less to wait for.
  const Rounder& rounder_;
  int64_t row_bytes_;
  int64_t tiles_, lines_;  // In a panel, and its cache lines for each block.
  int64_t first_, end_;    // Of the rows.
  bool has_own_rows_;
  Schedule schedule_;
  int64_t group_size_;
  uint8_t* data_;
  int64_t pitch_;  // The bytes of `data_` for each row. A group fills the start of its rows' bytes.
};

}  // namespace

void multiply_in_groups(const Job& job, const std::vector<Run>& runs) {
  const Rounder rounder(job, runs);
  const Run& all = runs.front();
  if (runs.size() > 1 || all.count < kTasksForEachThread * kLeastWaveRows * job.threads) return Wave(job, rounder, runs).run();
  // An image has too many rows to round at once. Each task is a wave of its own, which stays in its thread's cache.
  Job alone = job;
  alone.threads = 1;
  const int64_t most_rows = std::clamp(rounder.rows_in_cache(), kLeastWaveRows, kMostSlabRows);
  const int64_t count = std::max(kTasksForEachThread, ceil_div(all.count, most_rows * job.threads)) * job.threads;
  const std::vector<Run> waves = cut(all, count, std::min<int64_t>(job.intake.group, kSlabUnit));
  parallel_for(job.threads, count, [&](int64_t task) { Wave(alone, rounder, {waves[task]}).run(); });
}

}  // namespace hloserve
