#include "avx512_vnni.h"

namespace hloserve {

extern const Isa kAvx512Vnni = make_isa("avx512_vnni");

}  // namespace hloserve
