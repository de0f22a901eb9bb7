// Paged attention as an XLA custom call: RoPE, the cache write and the read, in place.
#include <sys/mman.h>

#include <atomic>
#include <cmath>
#include <functional>

#include "flash.h"
#include "handler.h"
#include "schedule.h"

namespace hloserve {
namespace {

using Indices = ffi::Buffer<ffi::S32, 1>;
using PageTable = ffi::Buffer<ffi::S32, 2>;
using Rotations = ffi::Buffer<ffi::C64, 2>;  // [tokens][pairs that turn]
using AnyFloats = ffi::Buffer<ffi::F32>;

// A context is cut into segments of this many slots, which threads can share. Every query's is cut at the same places,
// whether or not they do. A sliding window is one segment: its positions count from a page that depends on the step.
constexpr int kSegment = 256;
constexpr int kShortContext = 512;      // Up to here, moving queries and results between cores costs more than reading pages twice.
constexpr int64_t kStoresInTask = 32;  // Of one head of one token.

// RoPE in any layout: each element times its factor, plus its partner times the factor in the second row.
void mix(const float* x, const float* factors, const int64_t* partners, int head_dim, float scale, float* out) {
  for (int d = 0; d < head_dim; ++d) out[d] = (x[d] * factors[d] + x[partners[d]] * factors[head_dim + d]) * scale;
}

// The changes of the scores, as in scores.py. Their tensors are [blocks][tensors][tokens][heads or 1][keys of a block].
struct ScoreChanges {
  Numbers kinds;  // For each: its Change, and whether it has a tensor.
  ffi::Span<const float> numbers;
  const float* tensors;
  ffi::Span<const int64_t> sizes;

  // Changes the scores that one head of a token gives to `count` keys from `first` on.
  void apply(int64_t token, int64_t head, int first, float* scores, int count) const {
    int64_t tensor = 0;
    for (size_t i = 0; i < numbers.size(); ++i) {
      const auto kind = static_cast<Change>(kinds[2 * i]);
      if (!kinds[2 * i + 1]) {
        change(kind, numbers[i], scores, count, [number = numbers[i]](int) { return number; });
        continue;
      }
      for (int done = 0, part; done < count; done += part) {
        const int64_t block = (first + done) / sizes[4], key = (first + done) % sizes[4];
        const float* row = tensors + (((block * sizes[1] + tensor) * sizes[2] + token) * sizes[3] + head % sizes[3]) * sizes[4] + key;
        part = static_cast<int>(std::min<int64_t>(count - done, sizes[4] - key));
        change(kind, numbers[i], scores + done, part, [row](int at) { return row[at]; });
      }
      ++tensor;
    }
  }

  template <typename Other>
  static void change(Change kind, float number, float* scores, int count, Other other) {
    const auto each = [&](auto function) {
      for (int at = 0; at < count; ++at) scores[at] = function(scores[at], other(at));
    };
    switch (kind) {
      case Change::kAdd: return each(std::plus<float>());
      case Change::kMultiply: return each(std::multiplies<float>());
      case Change::kMaximum: return each([](float score, float limit) { return std::max(score, limit); });
      case Change::kMinimum: return each([](float score, float limit) { return std::min(score, limit); });
      case Change::kTanh: return each([](float score, float) { return std::tanh(score); });
      default: return each([number](float score, float is_kept) { return is_kept == 0 ? number : score; });
    }
  }
};

// Turns each block by the same orthogonal matrix, a Hadamard one. That changes no product of a query and a key, and it
// spreads the few large elements that keys have, which would leave the rest of their block with few levels in q8_0.
void spread_outliers(float* x, int width) {
  for (float* block = x; block < x + width; block += kBlock) {
    float halves[kBlock];
    _Pragma("GCC unroll 5") for (int size = 1; size < kBlock; size *= 2) {
      for (int i = 0; i < kBlock / 2; ++i) {
        halves[2 * i] = block[i] + block[i + kBlock / 2];
        halves[2 * i + 1] = block[i] - block[i + kBlock / 2];
      }
      std::copy_n(halves, kBlock, block);
    }
    for (int i = 0; i < kBlock; ++i) block[i] *= 1 / std::sqrt(float{kBlock});
  }
}

// Consecutive (token, query head) pairs that belong to one sequence and one KV head.
struct Span {
  int64_t first;
  int rows;
  int segments;           // Of its last row, which has the most.
  int64_t first_segment;  // Counted over all the spans.
};

// One layer's attention in one step.
struct Attention {
  const Isa& isa;
  int threads, window;
  float scale, cap;
  int64_t tokens, kv_heads, sharing;  // The last counts the query heads of a KV head.
  int turned;                         // Elements of a head that RoPE turns.
  const float *q, *k, *v, *rotations;
  const int32_t *positions, *sequences;
  HeadPages cache;  // The first head, with the first row of the page table.
  int64_t table_columns;
  float* out;
  const float* factors;  // These two take the place of `rotations`, if they are set.
  const int64_t* partners;
  ScoreChanges changes;
  const float* sinks;  // If set, one more score for each query head.

  void store(int64_t head, int64_t token) const {
    thread_local Scratch scratch;
    float *key = scratch.get<float>(2 * cache.width), *value = key + cache.width;
    const int64_t start = (token * kv_heads + head) * cache.head_dim;
    turn(k + start, token, 1.0f, key);
    std::fill(std::copy_n(v + start, cache.head_dim, value), value + cache.width, 0.0f);
    isa.store(pages_of(token, head), positions[token], key, value);
  }

  // Tasks take a part of the step's tokens through every head, and then the next part. Over a long context there is one
  // part, so that a thread keeps to the pages of a few heads. Over a short one each thread has a part, as in the products.
  int64_t count_parts() const {
    const bool is_short = std::all_of(positions, positions + tokens, [](int32_t position) { return position < kShortContext; });
    return is_short && tokens >= kLeastOwnRows * threads ? threads : 1;
  }

  // The KV head of a task, and its index among that head's `count` tokens or spans.
  std::pair<int64_t, int64_t> locate(int64_t task, int64_t count, int64_t parts) const {
    const int64_t part_size = ceil_div(count, parts), first = task / (part_size * kv_heads) * part_size;
    const int64_t size = std::min(part_size, count - first), within = task - first * kv_heads;
    return {within / size, first + within % size};
  }

  void write_cache(int64_t parts) const {
    const int64_t stores = kv_heads * tokens;
    parallel_for(threads, ceil_div(stores, kStoresInTask), [&](int64_t task) {
      for (int64_t i = task * kStoresInTask; i < std::min(stores, (task + 1) * kStoresInTask); ++i) {
        const auto [head, token] = locate(i, tokens, parts);
        store(head, token);
      }
    });
  }

  void run() const {
    const std::vector<Span> spans = cut_into_spans();
    if (spans.empty()) return;
    const int64_t count = spans.size(), segments = spans.back().first_segment + spans.back().segments;
    int longest = 0;
    for (const Span& span : spans) longest = std::max(longest, span.segments);
    const int64_t segment_size = isa.query_group * partial_stride(cache.width);
    const bool task_is_span = threads == 1 || longest == 1 || kv_heads * segments >= kTasksForEachThread * threads * longest;
    // In plain decoding only one task reads a token's key and value, so it can write them too. That saves a barrier.
    const bool is_one_each = count == tokens && std::adjacent_find(sequences, sequences + tokens, std::greater_equal()) == sequences + tokens;
    const bool task_stores = task_is_span && is_one_each;
    const int64_t parts = count_parts();
    if (!task_stores) write_cache(parts);
    if (task_is_span) {
      return parallel_for(threads, kv_heads * count, [&](int64_t task) {
        thread_local Scratch scratch;
        const auto [head, index] = locate(task, count, parts);
        if (task_stores) store(head, index);
        const Span& span = spans[index];
        Partial* partials = scratch.get<Partial>(span.segments * segment_size);
        attend(head, span, 0, span.segments, partials);
        merge(head, span, partials);
      });
    }
    // A whole span would be too large a share of the work, so a task is one segment. The last of a span to finish merges them.
    thread_local Scratch scratch;
    Partial* all_partials = scratch.get<Partial>(kv_heads * segments * segment_size);
    std::vector<std::atomic<int>> finished(kv_heads * count);
    parallel_for(threads, kv_heads * segments, [&](int64_t task) {
      const int64_t head = task / segments, index = task % segments;
      const auto span = std::partition_point(spans.begin(), spans.end(), [index](const Span& each) { return each.first_segment <= index; }) - 1;
      const int segment = static_cast<int>(index - span->first_segment);
      Partial* partials = all_partials + (task - segment) * segment_size;
      attend(head, *span, segment, segment + 1, partials);
      if (++finished[head * count + (span - spans.begin())] == span->segments) merge(head, *span, partials);
    });
  }

  std::vector<Span> cut_into_spans() const {
    std::vector<Span> spans;
    int64_t segments = 0;
    for (int64_t begin = 0, end = 1; begin < tokens; begin = end++) {
      while (end < tokens && sequences[end] == sequences[begin] && positions[end] == positions[end - 1] + 1) ++end;
      for (int64_t row = begin * sharing; row < end * sharing; row += isa.query_group) {
        const int rows = static_cast<int>(std::min<int64_t>(isa.query_group, end * sharing - row));
        spans.push_back({row, rows, segments_of((row + rows - 1) / sharing), segments});
        segments += spans.back().segments;
      }
    }
    return spans;
  }

  // Fills in the segments from `begin` to `end` of a span's partials, which are [rows][segments].
  void attend(int64_t head, const Span& span, int begin, int end, Partial* partials) const {
    const int64_t first_token = span.first / sharing;
    int lengths[kMaxQueries];
    for (int r = 0; r < span.rows; ++r) lengths[r] = positions[(span.first + r) / sharing] + 1;
    // Whole pages before the window are left out, so that every slot keeps its lane and the sums their order.
    const int skipped = window ? std::max(0, lengths[0] - window) / kPage * kPage : 0;
    const int slots = lengths[span.rows - 1] - skipped, longest = window ? slots : kSegment;
    // Whole pairs of pages, plus one so that rows do not compete for the same cache sets.
    const int64_t stride = (2 * ceil_div(longest, 2 * kPage) + 1) * kPage;
    thread_local Scratch scratch;
    QueryGroup group{span.rows, {}, 0, queries_of(head, span), scratch.get<float>(span.rows * stride), stride,
                     nullptr, span.segments * partial_stride(cache.width), window, cap};
    int first;
    const auto change = [&](int row, float* scores, int count) {
      changes.apply((span.first + row) / sharing, head * sharing + (span.first + row) % sharing, first, scores, count);
    };
    if (changes.numbers.size()) {
      group.changer = &change;
      group.change = [](const void* changer, int row, float* scores, int count) { (*static_cast<decltype(&change)>(changer))(row, scores, count); };
    }
    for (int segment = begin; segment < end; ++segment) {
      first = skipped + segment * kSegment;
      HeadPages pages = pages_of(first_token, head);
      pages.table += first / kPage;
      for (int r = 0; r < span.rows; ++r) group.lengths[r] = std::clamp(lengths[r] - first, 0, longest);
      group.slots = lengths[span.rows - 1] - first;
      group.out = partials + segment * partial_stride(cache.width);
      isa.attend(pages, group);
    }
  }

  void merge(int64_t head, const Span& span, const Partial* partials) const {
    thread_local Scratch scratch;
    float* mixed = scratch.get<float>(cache.width);
    for (int r = 0; r < span.rows; ++r, partials += span.segments * partial_stride(cache.width)) {
      const int segments = segments_of((span.first + r) / sharing);
      isa.merge(partials, segments, cache.width, mixed);
      if (sinks) {
        const float share = share_beside(sinks[head * sharing + (span.first + r) % sharing], partials, segments);
        for (int d = 0; d < cache.head_dim; ++d) mixed[d] *= share;
      }
      std::copy_n(mixed, cache.head_dim, out + start_of(head, span.first + r));
    }
  }

  // The share of the softmax that a sink leaves to the keys.
  float share_beside(float sink, const Partial* partials, int segments) const {
    const int stride = partial_stride(cache.width);
    float peak = sink, total = 0;
    for (int s = 0; s < segments; ++s) peak = std::max(peak, partials[s * stride].peak);
    for (int s = 0; s < segments; ++s) total += partials[s * stride].total * std::exp(partials[s * stride].peak - peak);
    return total / (total + std::exp(sink - peak));
  }

  const void* queries_of(int64_t head, const Span& span) const {
    thread_local Scratch float_scratch, quantised_scratch;
    float* queries = float_scratch.get<float>(span.rows * cache.width);
    for (int r = 0; r < span.rows; ++r) {
      turn(q + start_of(head, span.first + r), (span.first + r) / sharing, scale, queries + r * cache.width);
    }
    if (cache.type != CacheType::kQ8_0) return queries;
    const int blocks = cache.width / kBlock;
    QuantisedBlock* quantised = quantised_scratch.get<QuantisedBlock>(blocks * span.rows);
    for (int r = 0; r < span.rows; ++r) isa.quantise(Format::kQ8_0, queries + r * cache.width, blocks, quantised + r, span.rows);
    return quantised;
  }

  // A query or a key, as it goes into the scores.
  void turn(const float* x, int64_t token, float factor, float* turned_x) const {
    if (factors) {
      mix(x, factors + token * 2 * cache.head_dim, partners, cache.head_dim, factor, turned_x);
    } else {
      isa.rotate(x, rotations + token * turned, turned, factor, turned_x);
      for (int d = turned; d < cache.head_dim; ++d) turned_x[d] = x[d] * factor;
    }
    std::fill(turned_x + cache.head_dim, turned_x + cache.width, 0.0f);
    if (cache.type == CacheType::kQ8_0) spread_outliers(turned_x, cache.width);
  }

  int segments_of(int64_t token) const { return window ? 1 : positions[token] / kSegment + 1; }

  // Of a (token, query head) pair, in the queries and in the output.
  int64_t start_of(int64_t head, int64_t row) const {
    return ((row / sharing * kv_heads + head) * sharing + row % sharing) * cache.head_dim;
  }

  HeadPages pages_of(int64_t token, int64_t head) const {
    HeadPages pages = cache;
    pages.base += head * (cache.page_stride / kv_heads);
    pages.table += sequences[token] * table_columns;
    return pages;
  }
};

bool pages_exist(const int32_t* sequences, const int32_t* positions, int64_t tokens, const PageTable& table,
                 int64_t pages) {
  const int64_t columns = table.dimensions()[1];
  for (int64_t t = 0; t < tokens; ++t) {
    if (sequences[t] < 0 || sequences[t] >= table.dimensions()[0]) return false;
    if (positions[t] < 0 || positions[t] >= columns * kPage) return false;
    if (t + 1 < tokens && sequences[t + 1] == sequences[t] && positions[t + 1] > positions[t]) continue;  // It checks more.
    const int32_t* row = table.typed_data() + sequences[t] * columns;
    const auto exists = [pages](int32_t page) { return page >= 0 && page < pages; };
    if (!std::all_of(row, row + positions[t] / kPage + 1, exists)) return false;
  }
  return true;
}

// The cache is [pages][KV heads][2][kPage * width], with the scales' bytes too for q8_0. `updated` is the same memory.
ffi::Error attend(int32_t isa_index, int32_t threads, int32_t window, float scale, float cap, Numbers partners, Numbers kinds,
                  ffi::Span<const float> numbers, Count live, Rows q, Rows k, Rows v, ffi::AnyBuffer cache, Rotations rotations,
                  AnyFloats factors, Indices positions, Indices sequences, PageTable table, AnyFloats tensors, AnyFloats sinks,
                  ffi::Result<Rows> out, ffi::Result<ffi::AnyBuffer> updated) {
  const int64_t tokens = *live.typed_data();
  if (!supported_isa(isa_index) || tokens > q.dimensions()[0] || cache.untyped_data() != updated->untyped_data() ||
      !pages_exist(sequences.typed_data(), positions.typed_data(), tokens, table, cache.dimensions()[0])) {
    return ffi::Error::InvalidArgument("attention: a token's sequence, position or page is out of range");
  }
  const ffi::DataType element = cache.element_type();
  if (element != ffi::F32 && element != ffi::F16 && element != ffi::S8) {
    return ffi::Error::InvalidArgument("attention: the cache must hold float32, float16 or q8_0");
  }
  const CacheType type = element == ffi::S8 ? CacheType::kQ8_0 : element == ffi::F16 ? CacheType::kFloat16 : CacheType::kFloat32;
  const int64_t elements = cache.dimensions()[3] / kPage, kv_heads = cache.dimensions()[1];
  const int width = static_cast<int>(type == CacheType::kQ8_0 ? elements / (kBlock + 2) * kBlock : elements);
  const int head_dim = static_cast<int>(k.dimensions()[1] / kv_heads), turned = static_cast<int>(2 * rotations.dimensions()[1]);
  if (turned > head_dim || head_dim > width || (turned && rotations.dimensions()[0] < tokens)) {
    return ffi::Error::InvalidArgument("attention: the heads, the cache and the rotations do not fit together");
  }
  const auto is_element = [head_dim](int64_t index) { return index >= 0 && index < head_dim; };
  const auto sizes = tensors.dimensions();
  const bool mixing_fits = !partners.size() || (partners.size() == static_cast<size_t>(head_dim) && factors.element_count() >= static_cast<size_t>(tokens * 2 * head_dim) &&
                                                std::all_of(partners.begin(), partners.end(), is_element));
  const bool tensors_fit = !tensors.element_count() || (sizes.size() == 5 && sizes[2] >= tokens && sizes[0] * sizes[4] >= table.dimensions()[1] * kPage);
  if (!mixing_fits || !tensors_fit || (sinks.element_count() && sinks.element_count() * head_dim != static_cast<size_t>(q.dimensions()[1]))) {
    return ffi::Error::InvalidArgument("attention: RoPE's factors, the scores' tensors or the sinks do not fit the step");
  }
  const int64_t page_bytes = kv_heads * 2 * cache.dimensions()[3] * ffi::ByteWidth(element);
  const HeadPages pages{static_cast<uint8_t*>(updated->untyped_data()), table.typed_data(), page_bytes, head_dim, width, type};
  const Attention attention{*supported_isa(isa_index), threads, window, scale, cap,
                            tokens, kv_heads, q.dimensions()[1] / k.dimensions()[1], turned,
                            q.typed_data(), k.typed_data(), v.typed_data(), reinterpret_cast<const float*>(rotations.typed_data()),
                            positions.typed_data(), sequences.typed_data(), pages, table.dimensions()[1], out->typed_data(),
                            partners.size() ? factors.typed_data() : nullptr, partners.begin(), {kinds, numbers, tensors.typed_data(), sizes},
                            sinks.element_count() ? sinks.typed_data() : nullptr};
  attention.run();
  return ffi::Error::Success();
}

// Hands back XLA's buffer unwritten, so the system commits memory only for the pages that get used.
ffi::Error reserve([[maybe_unused]] ffi::Result<ffi::AnyBuffer> cache) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(cache->untyped_data());
  const uintptr_t begin = ceil_div(start, kHugePage) * kHugePage, end = (start + cache->size_bytes()) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return ffi::Error::Success();
}

}  // namespace

EXPORT_HANDLER(hloserve_attend);
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_attend, attend,
                              bind_kernel()
                                  .Attr<int32_t>("window")
                                  .Attr<float>("scale")
                                  .Attr<float>("cap")
                                  .Attr<Numbers>("partners")
                                  .Attr<Numbers>("changes")
                                  .Attr<ffi::Span<const float>>("numbers")
                                  .Arg<Count>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Rotations>()
                                  .Arg<AnyFloats>()
                                  .Arg<Indices>()
                                  .Arg<Indices>()
                                  .Arg<PageTable>()
                                  .Arg<AnyFloats>()
                                  .Arg<AnyFloats>()
                                  .Ret<Rows>()
                                  .Ret<ffi::AnyBuffer>());
EXPORT_HANDLER(hloserve_reserve);
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_reserve, reserve, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

}  // namespace hloserve
