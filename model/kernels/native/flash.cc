// Attention without a cache, as XLA custom calls: over tensors in any layout, and over packed sequences.
#include <atomic>
#include <tuple>

#include "arguments.h"

namespace hloserve {
namespace {

// Tells the calls apart, so that no thread takes an earlier call's copy of the keys for this one's.
uint64_t next_call() {
  static std::atomic<uint64_t> calls{0};
  return ++calls;
}

// Between the rows of one head lie all the others', so they touch more pages than the processor can keep track of.
// A thread that is about to read them many times copies them together first.
void gather_head(AttentionBlock& block, uint64_t call) {
  thread_local Scratch scratch;
  thread_local std::tuple<uint64_t, const float*, const float*> held;
  float* copy = scratch.get<float>(block.keys * (block.depth + block.value_depth));
  const bool is_held = held == std::tuple{call, block.k.data, block.v.data};
  held = {call, block.k.data, block.v.data};
  for (auto [matrix, columns] : {std::pair{&block.k, block.depth}, {&block.v, block.value_depth}}) {
    if (matrix->column_stride != 1 || matrix->row_stride == columns) continue;
    for (int64_t key = 0; !is_held && key < block.keys; ++key) std::copy_n(matrix->data + key * matrix->row_stride, columns, copy + key * columns);
    *matrix = {copy, columns, 1};
    copy += block.keys * columns;
  }
}

// How far from its own place a query has keys that its changes do not hide.
struct Reach {
  int64_t before = INT32_MAX, after = INT32_MAX;
};

// Runs one of the blocks that `queries` queries are cut into. `whole` describes them all.
void attend_part(const Isa& isa, uint64_t call, AttentionBlock whole, int64_t queries, int64_t index, Reach reach = {}) {
  if (queries > 4 * kQueryBlock) gather_head(whole, call);
  // Whole vectors are dealt out evenly, since a block of only one cannot keep the processor busy.
  const int64_t blocks = ceil_div(queries, kQueryBlock), vectors = ceil_div(queries, isa.lanes);
  const int64_t first = vectors * index / blocks * isa.lanes, end = std::min(queries, vectors * (index + 1) / blocks * isa.lanes);
  const auto skip_rows = [&](Strided& matrix) { matrix.data += matrix.data ? first * matrix.row_stride : 0; };
  ScoreChange changes[kMaxScoreChanges];
  std::copy_n(whole.changes, whole.change_count, changes);
  whole.changes = changes;
  for (int i = 0; i < whole.change_count; ++i) skip_rows(changes[i].matrix);
  skip_rows(whole.q);
  skip_rows(whole.sink);
  const int64_t first_key = std::max<int64_t>(0, first - reach.before);
  whole.keys = std::min(whole.keys, end + reach.after) - first_key;
  whole.k.data += first_key * whole.k.row_stride;
  whole.v.data += first_key * whole.v.row_stride;
  for (int i = 0; i < whole.change_count; ++i) changes[i].matrix.data += changes[i].matrix.data ? first_key * changes[i].matrix.column_stride : 0;
  thread_local Scratch scratch;
  whole.scratch = scratch.get<float>((whole.depth + whole.value_depth + 2 * kKeyBlock + 32) * kQueryBlock);
  whole.out += first * whole.out_stride;
  whole.queries = static_cast<int>(end - first);
  isa.attend_block(whole);
}

// One matrix for each head, anywhere inside a tensor.
struct Matrices {
  Strided first;  // As if it started where the tensor does.
  Numbers starts;

  Strided of(int64_t head) const { return {first.data ? first.data + starts[head] : nullptr, first.row_stride, first.column_stride}; }
};

// Reads where the matrices lie in `tensor`, which may be left out.
template <typename Float>
Matrices read_matrices(Arguments& arguments, const Tensor<Float>& tensor, int64_t heads, int64_t rows, int64_t columns) {
  const Matrices matrices{{tensor.data, arguments.integer(), arguments.integer()}, arguments.integers()};
  const int64_t reach = (rows - 1) * matrices.first.row_stride + (columns - 1) * matrices.first.column_stride;
  arguments.require(static_cast<int64_t>(matrices.starts.size()) == heads);
  for (const int64_t start : matrices.starts) arguments.require(!tensor.data || (start >= 0 && start < tensor.count - reach));
  return matrices;
}

// out = softmax(changes(scale * q k^T)) v, for each head.
void flash(Arguments& arguments) {
  const int64_t heads = arguments.integer(), queries = arguments.integer(1), keys = arguments.integer(1);
  const int64_t depth = arguments.integer(1), value_depth = arguments.integer(1);
  const bool zeroes_empty_rows = arguments.integer();
  const float scale = arguments.number();
  const auto read = [&](int64_t rows, int64_t columns) { return read_matrices(arguments, arguments.operand<float>(), heads, rows, columns); };
  const Matrices q = read(queries, depth), k = read(keys, depth), v = read(keys, value_depth), sinks = read(queries, 1);
  const int change_count = static_cast<int>(arguments.integer(0, kMaxScoreChanges));
  ScoreChange first_changes[kMaxScoreChanges];
  std::vector<Matrices> terms;
  for (int i = 0; i < change_count; ++i) {
    first_changes[i] = {arguments.choice<Change>(), {}, arguments.number()};
    terms.push_back(read(queries, keys));
    arguments.require(first_changes[i].kind != Change::kKeep || terms[i].first.data);
  }
  const Tensor<float> result = arguments.result();
  const Matrices out = read_matrices(arguments, result, heads, queries, value_depth);
  arguments.require(q.first.data && k.first.data && v.first.data && result.data && (out.first.column_stride == 1 || value_depth == 1));
  if (!arguments.fit()) return;

  const int64_t blocks = ceil_div(queries, kQueryBlock);
  const uint64_t call = next_call();
  parallel_for(arguments.context().threads, heads * blocks, [&](int64_t task) {
    const int64_t head = task / blocks;
    ScoreChange changes[kMaxScoreChanges];
    for (int i = 0; i < change_count; ++i) changes[i] = {first_changes[i].kind, terms[i].of(head), first_changes[i].number};
    const AttentionBlock whole{q.of(head), k.of(head), v.of(head), sinks.of(head), changes, change_count, result.data + out.starts[head],
                               out.first.row_stride, 0, keys, depth, value_depth, scale, zeroes_empty_rows};
    attend_part(arguments.context().isa, call, whole, queries, task % blocks);
  });
}

// A change of packed attention's scores, whose table is [heads or 1][longest][longest] or [heads or 1][distances].
struct TabledChange {
  ScoreChange first;
  int64_t head_stride;
};

TabledChange read_tabled_change(Arguments& arguments, int64_t heads, int64_t longest_text) {
  const Change kind = arguments.choice<Change>();
  const float number = arguments.number();
  const bool is_by_distance = arguments.integer();
  const Tensor<const float> table = arguments.operand<float>();
  arguments.require(kind != Change::kKeep || table.data);
  if (!table.data) return {{kind, {}, number}, 0};
  const int64_t longest = is_by_distance ? (table.columns + 1) / 2 : table.columns;
  const int64_t size = is_by_distance ? 2 * longest - 1 : longest * longest;
  arguments.require(longest >= longest_text && (table.count == size || table.count == heads * size));
  const Strided matrix = is_by_distance ? Strided{table.data + longest - 1, -1, 1} : Strided{table.data, longest, 1};
  return {{kind, matrix, number}, table.count == size ? 0 : size};
}

// Attention within each text, of which the i-th is the rows from starts[i] to starts[i + 1].
void flash_packed(Arguments& arguments) {
  const int64_t heads = arguments.integer(1), kv_heads = arguments.integer(1);
  const Reach reach{arguments.integer(), arguments.integer()};
  const float scale = arguments.number();
  const Tensor<const float> q = arguments.operand<float>(), k = arguments.operand<float>(), v = arguments.operand<float>();
  const Tensor<const int32_t> starts = arguments.operand<int32_t>();
  const Tensor<float> out = arguments.result();
  const int64_t depth = q.columns / heads, value_depth = out.columns / heads, count = starts.count;
  const int32_t* start = starts.data;
  arguments.require(depth && value_depth && heads % kv_heads == 0 && q.rows == out.rows && k.rows == out.rows && v.rows == out.rows);
  arguments.require(q.columns == heads * depth && k.columns == kv_heads * depth);
  arguments.require(out.columns == heads * value_depth && v.columns == kv_heads * value_depth);
  arguments.require(count && start[0] >= 0 && std::is_sorted(start, start + count) && start[count - 1] <= out.rows);
  int64_t longest = 0;
  for (int64_t i = 1; i < count; ++i) longest = std::max(longest, int64_t{start[i]} - start[i - 1]);
  const int change_count = static_cast<int>(arguments.integer(0, kMaxScoreChanges));
  TabledChange tabled[kMaxScoreChanges];
  for (int i = 0; i < change_count; ++i) tabled[i] = read_tabled_change(arguments, heads, longest);
  if (!arguments.fit()) return;

  std::vector<int64_t> tasks_before(count);
  for (int64_t i = 1; i < count; ++i) tasks_before[i] = tasks_before[i - 1] + heads * ceil_div(start[i] - start[i - 1], kQueryBlock);
  const uint64_t call = next_call();
  parallel_for(arguments.context().threads, tasks_before.back(), [&](int64_t task) {
    const int64_t i = std::upper_bound(tasks_before.begin(), tasks_before.end(), task) - tasks_before.begin() - 1;
    const int64_t length = start[i + 1] - start[i], blocks = ceil_div(length, kQueryBlock);
    const int64_t own = task - tasks_before[i], head = own / blocks, kv_head = head / (heads / kv_heads);
    const auto part = [&](const Tensor<const float>& x, int64_t column) { return Strided{x.data + start[i] * x.columns + column, x.columns, 1}; };
    ScoreChange changes[kMaxScoreChanges];
    for (int c = 0; c < change_count; ++c) {
      changes[c] = tabled[c].first;
      changes[c].matrix.data += head * tabled[c].head_stride;
    }
    const AttentionBlock whole{part(q, head * depth), part(k, kv_head * depth), part(v, kv_head * value_depth), {}, changes, change_count,
                               out.data + start[i] * out.columns + head * value_depth, out.columns, 0, length, depth, value_depth, scale, false};
    attend_part(arguments.context().isa, call, whole, length, own % blocks, reach);
  });
}

}  // namespace

DEFINE_KERNEL(flash);
DEFINE_KERNEL(flash_packed);

}  // namespace hloserve
