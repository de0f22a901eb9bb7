#include "neon.h"

namespace hloserve {

extern const Isa kNeon = make_isa("neon_dot");

}  // namespace hloserve
