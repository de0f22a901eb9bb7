// The inner loops of paged attention, for any vector width.
//
// Each query is scored against its whole context before the softmax, in the order of the slots, so its
// result does not depend on which other queries are in the step.
#pragma once

#include "isa.h"
#include "vectors.h"

namespace hloserve {
namespace {

INLINE Floats load_cached(const float* from) { return load<Floats>(from); }
INLINE Floats load_cached(const uint16_t* from) { return widen_float16(load<Halves>(from)); }
INLINE void save_cached(float* to, Floats value) { save(to, value); }
INLINE void save_cached(uint16_t* to, Floats value) {
  save(to, narrow_float16(smaller(splat(65504.0f), larger(splat(-65504.0f), value))));
}

template <typename T>
INLINE T* keys_at(const HeadPages& pages, int slot) {
  return reinterpret_cast<T*>(pages.base + pages.table[slot / kPage] * pages.page_stride) + slot % kPage;
}

template <typename T>
INLINE T* values_at(const HeadPages& pages, int slot) {
  return keys_at<T>(pages, slot - slot % kPage) + (kPage + slot % kPage) * pages.width;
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

template <typename T, int Rows>
INLINE void score(const HeadPages& pages, const QueryGroup& group) {
  const int length = group.lengths[Rows - 1];
  const auto within = [length](int slot) { return slot < length ? slot : 0; };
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
          const Floats query = splat(group.queries[r * pages.width + d + i]);
          UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = multiply_add(key[v], query, sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) save(group.scores + r * group.score_stride + slot + v * kLanes, sums[r][v]);
    }
  }
}

// Turns scores into unnormalised weights, zero outside the slots from `start` to `length`, and returns their sum.
INLINE float exponentiate(float* scores, int start, int length, int padded) {
  for (int slot = 0; slot < start; ++slot) scores[slot] = -__builtin_inff();
  // Overwritten, not added to: a slot past the end may hold anything, NaN included.
  for (int slot = length; slot < padded; ++slot) scores[slot] = -__builtin_inff();
  Floats peak = splat(-__builtin_inff()), total{};
  for (int slot = 0; slot < padded; slot += kLanes) peak = larger(peak, load<Floats>(scores + slot));
  const float largest = largest_lane<float>(peak);
  for (int slot = 0; slot < padded; slot += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + slot) - largest);
    save(scores + slot, weights);
    total += weights;
  }
  return sum_lanes<float>(total);
}

template <typename T, int Rows, int Vectors>
INLINE void mix_values(const HeadPages& pages, const QueryGroup& group, const float* totals, int d) {
  const int length = group.lengths[Rows - 1];
  Floats sums[Rows][Vectors] = {};
  for (int first = 0; first < length; first += kPage) {
    const T* values = values_at<T>(pages, first) + d;
    const int end = first + kPage < length ? first + kPage : length;
    for (int slot = first; slot < end; ++slot, values += pages.width) {
      Floats value[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) value[v] = load_cached(values + v * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats weight = splat(group.scores[r * group.score_stride + slot]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(value[v], weight, sums[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) save(group.out + r * pages.width + d + v * kLanes, sums[r][v] / totals[r]);
  }
}

template <typename T, int Rows>
OWN_FUNCTION void attend_group(const HeadPages& pages, const QueryGroup& group) {
  score<T, Rows>(pages, group);
  const int padded = (group.lengths[Rows - 1] + kLanes - 1) / kLanes * kLanes;
  float totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    float* scores = group.scores + r * group.score_stride;
    if (group.cap) soft_cap(scores, padded, group.cap);
    totals[r] = exponentiate(scores, group.window ? group.lengths[r] - group.window : 0, group.lengths[r], padded);
  }
  constexpr int kVectors = Rows * 4 <= kQueryGroup * kValueVectors ? 4 : kValueVectors;
  int d = 0;
  for (; d + kVectors * kLanes <= pages.width; d += kVectors * kLanes) mix_values<T, Rows, kVectors>(pages, group, totals, d);
  for (; d < pages.width; d += kLanes) mix_values<T, Rows, 1>(pages, group, totals, d);
}

template <typename T, int Rows = kQueryGroup>
void attend_as(const HeadPages& pages, const QueryGroup& group) {
  if constexpr (Rows > 1) {
    if (group.rows < Rows) return attend_as<T, Rows - 1>(pages, group);
  }
  attend_group<T, Rows>(pages, group);
}

void store(const HeadPages& pages, int position, const float* key, const float* value) {
  (pages.is_half ? store_as<uint16_t> : store_as<float>)(pages, position, key, value);
}

void attend(const HeadPages& pages, const QueryGroup& group) {
  (pages.is_half ? attend_as<uint16_t> : attend_as<float>)(pages, group);
}

}  // namespace
}  // namespace hloserve
