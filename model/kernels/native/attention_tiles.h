// The inner loops of paged attention, for any vector width.
//
// A query is scored against a whole segment of its context before the softmax, in the order of the slots, and its
// segments are merged in their order. So its result does not depend on which other queries are in the step.
//
// The template parameter T is the type of a cached element: float, uint16_t for float16, or int8_t for q8_0.
#pragma once

#include "activation_tiles.h"
#include "quantised_tiles.h"

namespace hloserve {
namespace {

INLINE Floats load_cached(const float* from) { return load<Floats>(from); }
INLINE Floats load_cached(const uint16_t* from) { return widen_float16(load<Halves>(from)); }
INLINE Floats load_cached(const int8_t* from) {
  return __builtin_convertvector(widen_int8(reinterpret_cast<const uint8_t*>(from)), Floats);
}
INLINE void save_cached(float* to, Floats value) { save(to, value); }
INLINE void save_cached(uint16_t* to, Floats value) {
  save(to, narrow_float16(smaller(splat(65504.0f), larger(splat(-65504.0f), value))));
}

template <typename T>
constexpr bool kIsQuantised = sizeof(T) == 1;

template <typename T>
INLINE T* page_at(const HeadPages& pages, unsigned slot) {
  return reinterpret_cast<T*>(pages.base + pages.table[slot / kPage] * pages.page_stride);
}

template <typename T>
INLINE T* keys_at(const HeadPages& pages, unsigned slot) {
  return page_at<T>(pages, slot) + slot % kPage * (kIsQuantised<T> ? 4 : 1);
}

template <typename T>
INLINE T* values_at(const HeadPages& pages, unsigned slot) {
  return page_at<T>(pages, slot) + (kPage + slot % kPage) * pages.width;
}

INLINE uint16_t* key_scales_at(const HeadPages& pages, unsigned slot) {
  return page_at<uint16_t>(pages, slot) + kPage * pages.width + slot % kPage;
}

INLINE uint16_t* value_scales_at(const HeadPages& pages, unsigned slot) {
  return key_scales_at(pages, slot) + pages.width / kBlock * kPage;
}

void rotate(const float* x, const float* rotation, int count, float scale, float* out) {
  const Floats signs = interleave<0>(splat(-1.0f), splat(1.0f));
  for (int d = 0; d < count; d += kLanes) {
    const Floats pairs = load_some(x + d, count - d), factors = load_some(rotation + d, count - d);
    const Floats swapped = shuffle<1, 2, -1>(pairs, pairs);
    const Floats cosines = shuffle<0, 2, 0>(factors, factors), sines = shuffle<1, 2, 0>(factors, factors);
    save_some(out + d, count - d, (pairs * cosines + swapped * sines * signs) * scale);
  }
}

template <typename T>
void store_as(const HeadPages& pages, int position, const float* key, const float* value) {
  T* keys = keys_at<T>(pages, position);
  T* values = values_at<T>(pages, position);
  for (int d = 0; d < pages.width; d += kLanes) {
    T lanes[kLanes];
    save_cached(lanes, load<Floats>(key + d));
    UNROLL for (int lane = 0; lane < kLanes; ++lane) keys[(d + lane) * kPage] = lanes[lane];
    save_cached(values + d, load<Floats>(value + d));
  }
}

void store_quantised(const HeadPages& pages, int position, const float* key, const float* value) {
  for (int d = 0; d < pages.width; d += kBlock) {
    QuantisedBlock k, v;
    quantise(Format::kQ8_0, key + d, 1, &k, 1);
    quantise(Format::kQ8_0, value + d, 1, &v, 1);
    int8_t* keys = keys_at<int8_t>(pages, position) + d * kPage;
    // The keys take the place of the weights in dot_bytes, and so they get the weights' zero point.
    UNROLL for (int i = 0; i < kBlock; i += 4) save(keys + i * kPage, load<uint32_t>(k.codes + i) ^ kByteZeroPoint * 0x01010101u);
    __builtin_memcpy(values_at<int8_t>(pages, position) + d, v.codes, kBlock);
    uint16_t scales[kLanes];
    save_cached(scales, Floats{k.scale, v.scale});
    key_scales_at(pages, position)[d / kBlock * kPage] = scales[0];
    value_scales_at(pages, position)[d / kBlock * kPage] = scales[1];
  }
}

// A product in 8 bits like a linear layer's, in which the slots are the rows of the weights.
template <int Rows>
INLINE void score_quantised(const HeadPages& pages, const QueryGroup& group) {
  const auto within = [&group](int slot) { return slot < group.slots ? slot : 0; };
  const auto* queries = static_cast<const QuantisedBlock*>(group.queries);
  for (int slot = 0; slot < group.lengths[Rows - 1]; slot += 2 * kLanes) {
    const int8_t *keys[2], *next_keys[2];
    const uint16_t *scales[2], *next_scales[2];
    UNROLL for (int v = 0; v < 2; ++v) {
      const int own = within(slot + v * kLanes), next = within(slot + v * kLanes + 2 * kPage);
      keys[v] = keys_at<int8_t>(pages, own), scales[v] = key_scales_at(pages, own);
      next_keys[v] = keys_at<int8_t>(pages, next), next_scales[v] = key_scales_at(pages, next);
    }
    Floats sums[Rows][2] = {};
    for (int block = 0; block < pages.width / kBlock; ++block) {
      const QuantisedBlock* x = queries + block * Rows;
      Ints dots[Rows][2];
      UNROLL for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = splat(x[r].starts[0]);
      UNROLL for (int i = 0; i < kBlock; i += 4) {
        const int offset = (block * kBlock + i) * kPage;
        UNROLL for (int v = 0; v < 2; ++v) {
          __builtin_prefetch(next_keys[v] + offset);
          __builtin_prefetch(keys[v] + pages.width * kPage + offset, 0, 2);
        }
        const Ints key[2] = {load<Ints>(keys[0] + offset), load<Ints>(keys[1] + offset)};
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints query = splat(load<int32_t>(x[r].codes + i));
          UNROLL for (int v = 0; v < 2; ++v) dots[r][v] = dot_bytes(dots[r][v], key[v], query);
        }
      }
      UNROLL for (int v = 0; v < 2; ++v) {
        __builtin_prefetch(next_scales[v] + 2 * block * kPage);
        const Floats scale = load_cached(scales[v] + block * kPage);
        UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = multiply_add(scale_dots(dots[r][v], scale), splat(x[r].scale), sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) save(group.scores + r * group.score_stride + slot + v * kLanes, sums[r][v]);
    }
  }
}

template <typename T, int Rows>
INLINE void score(const HeadPages& pages, const QueryGroup& group) {
  const int length = group.lengths[Rows - 1];
  const auto within = [&group](int slot) { return slot < group.slots ? slot : 0; };
  const auto* queries = static_cast<const float*>(group.queries);
  for (int slot = 0; slot < length; slot += 2 * kLanes) {
    const T *keys[2], *next_keys[2];
    UNROLL for (int v = 0; v < 2; ++v) {
      keys[v] = keys_at<T>(pages, within(slot + v * kLanes));
      next_keys[v] = keys_at<T>(pages, within(slot + v * kLanes + 2 * kPage));
    }
    Floats sums[Rows][2] = {};
    for (int d = 0; d < pages.head_dim; d += 2) {
      // Pages are scattered, which defeats the hardware's prefetcher.
      UNROLL for (int v = 0; v < 2; ++v) {
        __builtin_prefetch(next_keys[v] + d * kPage);
        __builtin_prefetch(keys[v] + (pages.width + d) * kPage, 0, 2);
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        const Floats key[2] = {load_cached(keys[0] + (d + i) * kPage), load_cached(keys[1] + (d + i) * kPage)};
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats query = splat(queries[r * pages.width + d + i]);
          UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = add_product(key[v], query, sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) save(group.scores + r * group.score_stride + slot + v * kLanes, sums[r][v]);
    }
  }
}

// Turns scores into unnormalised weights, zero for the slots that a row does not see. The rows go side by side, since a
// short one alone is a single chain of dependent instructions.
template <int Rows>
OWN_FUNCTION void weigh_scores(const QueryGroup& original) {
  const QueryGroup group = original;  // A copy, which the stores cannot alias.
  const int length = group.lengths[Rows - 1];
  for (int r = 0; r < Rows; ++r) {
    float* scores = group.scores + r * group.score_stride;
    if (group.cap) soft_cap(scores, group.lengths[r], group.cap);
    if (group.change) group.change(group.changer, r, scores, group.lengths[r]);
  }
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  Floats peaks[Rows], totals[Rows] = {};
  UNROLL for (int r = 0; r < Rows; ++r) peaks[r] = splat(-__FLT_MAX__);  // Finite, because a mask may hide a whole segment.
  for (int slot = 0; slot < length; slot += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* scores = group.scores + r * group.score_stride + slot;
      const int end = group.lengths[r], start = group.window ? end - group.window : 0;
      Floats seen = load<Floats>(scores);
      if (slot < start || slot + kLanes > end) {  // Replaced, not added to: a slot past the end may hold anything, NaN included.
        seen = (lanes >= start - slot) & (lanes < end - slot) ? seen : splat(-kInfinity);
        save(scores, seen);
      }
      peaks[r] = larger(peaks[r], seen);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) peaks[r] = splat(largest_lane<float>(peaks[r]));
  for (int slot = 0; slot < length; slot += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* scores = group.scores + r * group.score_stride + slot;
      const Floats weights = power_of_two((load<Floats>(scores) - peaks[r]) * kLog2E);
      save(scores, weights);
      totals[r] += weights;
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    Partial& out = group.out[r * group.out_stride];
    out.peak = peaks[r][0], out.total = sum_lanes<float>(totals[r]);
  }
}

template <typename T, int Rows, int Vectors>
INLINE void mix_values(const HeadPages& pages, const QueryGroup& group, int d) {
  constexpr int kBlocks = (Vectors * kLanes + kBlock - 1) / kBlock;
  const int length = group.lengths[Rows - 1];
  Floats sums[Rows][Vectors] = {};
  for (int first = 0; first < length; first += kPage) {
    const T* values = values_at<T>(pages, first) + d;
    [[maybe_unused]] float scales[kBlocks * kPage];
    if constexpr (kIsQuantised<T>) {
      const uint16_t* halves = value_scales_at(pages, first) + d / kBlock * kPage;
      UNROLL for (int i = 0; i < kBlocks * kPage; i += kLanes) save(scales + i, load_cached(halves + i));
    }
    const int end = first + kPage < length ? first + kPage : length;
    for (int slot = first; slot < end; ++slot, values += pages.width) {
      Floats value[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        value[v] = load_cached(values + v * kLanes);
        if constexpr (kIsQuantised<T>) value[v] *= scales[v * kLanes / kBlock * kPage + slot - first];
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats weight = splat(group.scores[r * group.score_stride + slot]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = add_product(value[v], weight, sums[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    float* out = reinterpret_cast<float*>(group.out + r * group.out_stride + 1) + d;
    UNROLL for (int v = 0; v < Vectors; ++v) save(out + v * kLanes, sums[r][v]);
  }
}

template <typename T, int Rows>
OWN_FUNCTION void attend_group(const HeadPages& pages, const QueryGroup& group) {
  if constexpr (kIsQuantised<T>) score_quantised<Rows>(pages, group);
  else score<T, Rows>(pages, group);
  weigh_scores<Rows>(group);
  constexpr int kVectors = Rows * 4 <= kQueryGroup * kValueVectors ? 4 : kValueVectors;
  int d = 0;
  for (; d + kVectors * kLanes <= pages.width; d += kVectors * kLanes) mix_values<T, Rows, kVectors>(pages, group, d);
  for (; d < pages.width; d += kLanes) mix_values<T, Rows, 1>(pages, group, d);
}

template <typename T, int Rows = kQueryGroup>
void attend_as(const HeadPages& pages, const QueryGroup& group) {
  if constexpr (Rows > 1) {
    if (group.rows < Rows) return attend_as<T, Rows - 1>(pages, group);
  }
  attend_group<T, Rows>(pages, group);
}

void store(const HeadPages& pages, int position, const float* key, const float* value) {
  switch (pages.type) {
    case CacheType::kFloat32: return store_as<float>(pages, position, key, value);
    case CacheType::kFloat16: return store_as<uint16_t>(pages, position, key, value);
    case CacheType::kQ8_0: return store_quantised(pages, position, key, value);
  }
}

void attend(const HeadPages& pages, const QueryGroup& group) {
  switch (pages.type) {
    case CacheType::kFloat32: return attend_as<float>(pages, group);
    case CacheType::kFloat16: return attend_as<uint16_t>(pages, group);
    case CacheType::kQ8_0: return attend_as<int8_t>(pages, group);
  }
}

void merge(const Partial* segments, int count, int width, float* out) {
  const int stride = partial_stride(width);
  float peak = segments->peak, total = 0;
  for (int s = 1; s < count; ++s) peak = segments[s * stride].peak > peak ? segments[s * stride].peak : peak;
  for (int s = 0; s < count; ++s, segments += stride) {
    const Floats factor = segments->peak == peak ? splat(1.0f) : exponential(splat(segments->peak - peak));
    const float* mixed = reinterpret_cast<const float*>(segments + 1);
    total += factor[0] * segments->total;
    for (int d = 0; d < width; d += kLanes) save(out + d, multiply_add(load<Floats>(mixed + d), factor, s ? load<Floats>(out + d) : Floats{}));
  }
  for (int d = 0; d < width; d += kLanes) save(out + d, load<Floats>(out + d) / total);
}

}  // namespace
}  // namespace hloserve
