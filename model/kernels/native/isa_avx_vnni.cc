// AVX2 with VNNI's dot product of bytes, as on Intel's desktops since Alder Lake.
constexpr unsigned kByteZeroPoint = 128;  // VNNI multiplies unsigned by signed.

#include "avx2.h"

namespace hloserve {
namespace {

INLINE Ints dot_bytes(Ints sum, Ints bytes, Ints activations) {
#ifdef HLOSERVE_MODELLED  // The same instruction in its AVX-512 encoding.
  asm("vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(bytes), "x"(activations));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(bytes), "x"(activations));
#endif
  return sum;
}

}  // namespace

extern const Isa kAvxVnni = make_isa("avx_vnni");

}  // namespace hloserve
