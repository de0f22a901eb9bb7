// Keeps memory busy between two products, while a worker has nothing else to do.
#pragma once

#include <cstdint>

#include "isa.h"

namespace hloserve {

// Every step reads the same matrices in the same order. So a worker remembers where it started in the product that came
// after this one, and fetches those weights while it waits. A wrong guess costs little, and a prefetch never faults.
class ReadAhead {
 public:
  void start_job() { is_first_read_ = true; }

  void note(const uint8_t* weights) {
    if (!is_first_read_) return;
    is_first_read_ = false;
    entry_of(latest_) = {latest_, weights};
    latest_ = weights;
    const Entry& known = entry_of(weights);
    next_ = known.successor;
    left_ = known.weights == weights ? kBytes : 0;
  }

  // Fetches a few lines into the second-level cache. False if there were none left.
  bool advance() {
    if (left_ <= 0) return false;
    for (int i = 0; i < kLinesAtOnce; ++i, next_ += kLine, left_ -= kLine) __builtin_prefetch(next_, 0, 2);
    return true;
  }

 private:
  static constexpr int kBytes = 128 << 10, kLinesAtOnce = 8, kHashBits = 11;

  struct Entry {
    const uint8_t *weights, *successor;
  };

  Entry& entry_of(const uint8_t* weights) {
    return entries_[static_cast<uint64_t>(reinterpret_cast<uintptr_t>(weights)) * 0x9e3779b97f4a7c15 >> (64 - kHashBits)];
  }

  Entry entries_[1 << kHashBits] = {};
  const uint8_t *latest_ = nullptr, *next_ = nullptr;
  int left_ = 0;
  bool is_first_read_ = false;
};

}  // namespace hloserve
