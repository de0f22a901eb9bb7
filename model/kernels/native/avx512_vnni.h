// AVX-512 with VNNI, whose dot product of bytes is one instruction.
#pragma once

constexpr unsigned kByteZeroPoint = 128;  // VNNI multiplies unsigned by signed.

#include "avx512.h"

namespace hloserve {
namespace {

INLINE Ints dot_bytes(Ints sum, Ints bytes, Ints activations) {
  // With the intrinsic, GCC copies the accumulator around each instruction.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(bytes), "v"(activations));
  return sum;
}

}  // namespace
}  // namespace hloserve
