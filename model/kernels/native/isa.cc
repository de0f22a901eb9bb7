// Chooses among the instruction sets at run time, so that one build serves every processor.
#include "isa.h"

#include <vector>

#if defined(HLOSERVE_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace hloserve {

extern const Isa kAvx512Vnni, kAvx512, kAvx2, kNeon, kPortable;

const Isa* supported_isa(int index) {
  static const std::vector<const Isa*> supported = [] {
    std::vector<const Isa*> found;
#if defined(HLOSERVE_X86)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      if (__builtin_cpu_supports("avx512vnni")) found.push_back(&kAvx512Vnni);
      found.push_back(&kAvx512);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#elif defined(HLOSERVE_ARM) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&kNeon);
#elif defined(HLOSERVE_ARM) && defined(__APPLE__)
    found.push_back(&kNeon);
#endif
    found.push_back(&kPortable);
    return found;
  }();
  return index >= 0 && index < static_cast<int>(supported.size()) ? supported[index] : nullptr;
}

}  // namespace hloserve

extern "C" __attribute__((visibility("default"))) const char* hloserve_isa_name(int index) {
  const hloserve::Isa* isa = hloserve::supported_isa(index);
  return isa ? isa->name : nullptr;
}
