// What the XLA custom calls have in common.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "isa.h"
#include "threads.h"

// The library hides every symbol but the handlers.
#define EXPORT_HANDLER(name) extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* name(XLA_FFI_CallFrame*)

#include "xla/ffi/api/ffi.h"

namespace hloserve {

namespace ffi = xla::ffi;

using Rows = ffi::Buffer<ffi::F32, 2>;
using Count = ffi::Buffer<ffi::S32, 0>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Every kernel is told its instruction set and its threads.
inline auto bind_kernel() { return ffi::Ffi::Bind().Attr<int32_t>("isa").Attr<int32_t>("threads"); }

// Memory that is kept from call to call, aligned to a cache line.
class Scratch {
 public:
  template <typename T>
  T* get(int64_t count) {
    lines_.resize(std::max<size_t>(lines_.size(), ceil_div(count * sizeof(T), kLine)));
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kLine) Line {
    char bytes[kLine];
  };
  std::vector<Line> lines_;
};

}  // namespace hloserve
