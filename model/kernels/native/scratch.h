// Working memory for the kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "isa.h"

namespace hloserve {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Memory that is kept from call to call, aligned to a cache line.
class Scratch {
 public:
  template <typename T>
  T* get(int64_t count) {
    lines_.resize(std::max<size_t>(lines_.size(), ceil_div(count * sizeof(T), kLine)));
    return reinterpret_cast<T*>(lines_.data());
  }

  int64_t bytes() const { return lines_.size() * kLine; }

 private:
  struct alignas(kLine) Line {
    char bytes[kLine];
  };
  std::vector<Line> lines_;
};

}  // namespace hloserve
