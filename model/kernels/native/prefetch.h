// How the products fetch their weights ahead of use.
#pragma once

#include "isa.h"
#include "vectors.h"

namespace hloserve {
namespace {

// A processor's own prefetcher keeps only a few lines in flight for each 4 KB page, so one stream leaves a fifth of a
// core's bandwidth unused. This reads the next pages side by side, each a little further along than the one after it.
// What it fetches depends on the address alone, so the next panel goes on where this one stops.
//
// With ONE_STREAM it fetches in order, two pages ahead. On Zen 5 one stream fills the bandwidth, and eight lose a fifth of it.
class Streams {
 public:
  INLINE explicit Streams(const uint8_t* start) : reached_((reinterpret_cast<uintptr_t>(start) + kStride - 1) / kStride * kStride) {}

  // Fetches as many lines ahead as the reader has passed on its way to `position`.
  INLINE void follow(const uint8_t* position) {
    for (; reached_ < reinterpret_cast<uintptr_t>(position); reached_ += kStride) {
      const uintptr_t newest = reached_ / kSpacing * kSpacing + kStreams * kSpacing + reached_ % kSpacing / kStreams;
      UNROLL for (int i = 0; i < kStreams; ++i) __builtin_prefetch(reinterpret_cast<const char*>(newest) - i * (kSpacing - kSpacing / kStreams));
    }
  }

 private:
#ifdef ONE_STREAM
  static constexpr int kStreams = 1, kSpacing = 8192;
#else
  static constexpr int kStreams = 8, kSpacing = 4096;
#endif
  static constexpr int kStride = kStreams * kLine;
  uintptr_t reached_;
};

// Fetches a pair of panels' next weights into the second-level cache over so many calls: all at once would fill the queue
// and stall the arithmetic.
class PanelsAhead {
 public:
  INLINE PanelsAhead(NextWeights next, int64_t calls)
      : panel_bytes_(next.panel_bytes),
        next_(next.start),
        end_(next_ + next.bytes),
        step_((next.bytes + calls * kLine - 1) / (calls * kLine) * kLine) {}

  INLINE void fetch_some() {
    _Pragma("GCC unroll 1") for (const uint8_t* stop = next_ + step_ < end_ ? next_ + step_ : end_; next_ < stop; next_ += kLine) {
      UNROLL for (int panel = 0; panel < 2; ++panel) __builtin_prefetch(next_ + panel * panel_bytes_, 0, 2);
    }
  }

 private:
  int64_t panel_bytes_;
  const uint8_t *next_, *end_;
  int64_t step_;
};

}  // namespace
}  // namespace hloserve
