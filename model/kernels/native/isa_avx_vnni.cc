// AVX2 with VNNI's dot product of bytes, as on Intel's desktops since Alder Lake.
constexpr unsigned kByteZeroPoint = 128;  // VNNI multiplies unsigned by signed.

#include "avx2.h"

namespace hloserve {
namespace {

INLINE Ints dot_bytes(Ints sum, Ints bytes, Ints activations) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(bytes), "x"(activations));
  return sum;
}

}  // namespace

extern const Isa kAvxVnni = make_isa("avx_vnni");

}  // namespace hloserve
