// Paged attention as an XLA custom call: RoPE, the cache write and the read, in place.
#include <sys/mman.h>

#include "handler.h"

namespace hloserve {
namespace {

using Indices = ffi::Buffer<ffi::S32, 1>;
using PageTable = ffi::Buffer<ffi::S32, 2>;
using Rotations = ffi::Buffer<ffi::C64, 2>;  // [tokens][pairs that turn]

// Consecutive (token, query head) pairs that belong to one sequence and one KV head.
struct Span {
  int64_t first;
  int rows;
};

std::vector<Span> cut_into_spans(const int32_t* sequences, const int32_t* positions, int64_t tokens, int64_t sharing,
                                 int64_t longest) {
  std::vector<Span> spans;
  for (int64_t begin = 0, end = 1; begin < tokens; begin = end++) {
    while (end < tokens && sequences[end] == sequences[begin] && positions[end] == positions[end - 1] + 1) ++end;
    for (int64_t row = begin * sharing; row < end * sharing; row += longest) {
      spans.push_back({row, static_cast<int>(std::min(longest, end * sharing - row))});
    }
  }
  return spans;
}

// Multiplies a head by `scale`, and the adjacent pairs of its first `turned` elements by complex numbers too.
void rotate(const float* x, const float* rotation, int turned, int head_dim, float scale, float* out) {
  for (int d = turned; d < head_dim; ++d) out[d] = x[d] * scale;
  for (int d = 0; d < turned; d += 2) {
    out[d] = (x[d] * rotation[d] - x[d + 1] * rotation[d + 1]) * scale;
    out[d + 1] = (x[d] * rotation[d + 1] + x[d + 1] * rotation[d]) * scale;
  }
}

bool pages_exist(const int32_t* sequences, const int32_t* positions, int64_t tokens, const PageTable& table,
                 int64_t pages) {
  const int64_t columns = table.dimensions()[1];
  for (int64_t t = 0; t < tokens; ++t) {
    if (sequences[t] < 0 || sequences[t] >= table.dimensions()[0]) return false;
    if (positions[t] < 0 || positions[t] >= columns * kPage) return false;
    const int32_t* row = table.typed_data() + sequences[t] * columns;
    const auto exists = [pages](int32_t page) { return page >= 0 && page < pages; };
    if (!std::all_of(row, row + positions[t] / kPage + 1, exists)) return false;
  }
  return true;
}

// The cache is [pages][KV heads][2][kPage * width], and `updated` is the same memory.
ffi::Error attend(int32_t isa_index, int32_t threads, int32_t window, float scale, float cap, Count live, Rows q, Rows k,
                  Rows v, ffi::AnyBuffer cache, Rotations rotations, Indices position_buffer,
                  Indices sequence_buffer, PageTable table, ffi::Result<Rows> out, ffi::Result<ffi::AnyBuffer> updated) {
  const int64_t tokens = *live.typed_data();
  const int32_t *positions = position_buffer.typed_data(), *sequences = sequence_buffer.typed_data();
  if (!supported_isa(isa_index) || tokens > q.dimensions()[0] || cache.untyped_data() != updated->untyped_data() ||
      !pages_exist(sequences, positions, tokens, table, cache.dimensions()[0])) {
    return ffi::Error::InvalidArgument("attention: a token's sequence, position or page is out of range");
  }
  const Isa& isa = *supported_isa(isa_index);
  const int width = static_cast<int>(cache.dimensions()[3] / kPage);
  const int64_t kv_heads = cache.dimensions()[1], sharing = q.dimensions()[1] / k.dimensions()[1];
  const int head_dim = static_cast<int>(k.dimensions()[1] / kv_heads), turned = static_cast<int>(2 * rotations.dimensions()[1]);
  if (turned > head_dim || head_dim > width || (turned && rotations.dimensions()[0] < tokens)) {
    return ffi::Error::InvalidArgument("attention: the heads, the cache and the rotations do not fit together");
  }
  const bool is_half = cache.element_type() == ffi::F16;
  const int64_t head_bytes = 2 * kPage * width * (is_half ? 2 : 4);

  const auto pages_of = [&](int64_t token, int64_t head) {
    return HeadPages{static_cast<uint8_t*>(updated->untyped_data()) + head * head_bytes,
                     table.typed_data() + sequences[token] * table.dimensions()[1],
                     kv_heads * head_bytes, head_dim, width, is_half};
  };
  const auto rotation_of = [&](int64_t token) {
    return reinterpret_cast<const float*>(rotations.typed_data()) + token * turned;
  };

  parallel_for(threads, kv_heads, [&](int64_t head) {
    thread_local Scratch scratch;
    float* key = scratch.get<float>(2 * width);
    float* value = key + width;
    std::fill_n(key, 2 * width, 0.0f);
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t start = (token * kv_heads + head) * head_dim;
      rotate(k.typed_data() + start, rotation_of(token), turned, head_dim, 1.0f, key);
      std::copy_n(v.typed_data() + start, head_dim, value);
      isa.store(pages_of(token, head), positions[token], key, value);
    }
  });

  const std::vector<Span> spans = cut_into_spans(sequences, positions, tokens, sharing, isa.query_group);
  const int64_t span_count = static_cast<int64_t>(spans.size());
  parallel_for(threads, kv_heads * span_count, [&](int64_t task) {
    const int64_t head = task / span_count;
    const Span span = spans[task % span_count];
    const auto token_of = [&](int r) { return (span.first + r) / sharing; };
    const auto start_of = [&](int r) {
      return ((token_of(r) * kv_heads + head) * sharing + (span.first + r) % sharing) * head_dim;
    };
    // Whole pages before the window are left out, so that every slot keeps its lane and the sums their order.
    const int skipped = window ? std::max(0, positions[token_of(0)] + 1 - window) / kPage * kPage : 0;
    HeadPages pages = pages_of(token_of(0), head);
    pages.table += skipped / kPage;
    // Whole pairs of pages, plus one so that rows do not compete for the same cache sets.
    const int64_t stride = (2 * ceil_div(positions[token_of(span.rows - 1)] + 1 - skipped, 2 * kPage) + 1) * kPage;
    thread_local Scratch scratch;
    float* queries = scratch.get<float>(span.rows * (2 * width + stride));
    float* mixed = queries + span.rows * width;
    QueryGroup group{span.rows, {}, queries, mixed + span.rows * width, stride, mixed, window, cap};
    for (int r = 0; r < span.rows; ++r) {
      group.lengths[r] = positions[token_of(r)] + 1 - skipped;
      rotate(q.typed_data() + start_of(r), rotation_of(token_of(r)), turned, head_dim, scale, queries + r * width);
    }
    isa.attend(pages, group);
    for (int r = 0; r < span.rows; ++r) std::copy_n(mixed + r * width, head_dim, out->typed_data() + start_of(r));
  });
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
                                  .Arg<Count>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Rotations>()
                                  .Arg<Indices>()
                                  .Arg<Indices>()
                                  .Arg<PageTable>()
                                  .Ret<Rows>()
                                  .Ret<ffi::AnyBuffer>());
EXPORT_HANDLER(hloserve_reserve);
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_reserve, reserve, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

}  // namespace hloserve
