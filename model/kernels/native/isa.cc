// Chooses among the instruction sets at run time, so that one build serves every processor.
#include "isa.h"

#include <algorithm>
#include <cstring>
#include <vector>

#if defined(HLOSERVE_X86)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// The build defines HLOSERVE_WITH_NAME for each recent set that the compiler knows.
namespace hloserve {
namespace {

#if defined(HLOSERVE_X86)
struct RecentFeatures {
  bool avx_vnni, avx512_bf16, amx;
};

// Linux lets a process use the tile registers only once it has asked, since they make its signal frames larger.
bool may_use_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// Older compilers' __builtin_cpu_supports does not know these. The bits are in leaf 7 of CPUID.
RecentFeatures recent_features() {
  constexpr unsigned kAvxVnniBit = 1 << 4, kBf16Bit = 1 << 5;  // Of eax in subleaf 1.
  constexpr unsigned kAmxBits = 1 << 22 | 1 << 24 | 1 << 25;  // Of edx in subleaf 0: bfloat16, tiles and int8.
  unsigned last_subleaf = 0, eax = 0, edx = 0, unused;
  __get_cpuid_count(7, 0, &last_subleaf, &unused, &unused, &edx);
  if (last_subleaf >= 1) __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  return {(eax & kAvxVnniBit) != 0, (eax & kBf16Bit) != 0, (edx & kAmxBits) == kAmxBits && may_use_tiles()};
}

void add_vector_sets(std::vector<Isa>& found) {
  [[maybe_unused]] const RecentFeatures has = recent_features();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512vnni")) {
#ifdef HLOSERVE_WITH_AMX
      if (has.amx) found.push_back(amx());
#endif
#ifdef HLOSERVE_WITH_AVX512_BF16
      if (has.avx512_bf16) found.push_back(avx512_bf16());
#endif
      found.push_back(kAvx512Vnni);
    }
    found.push_back(kAvx512);
  }
#ifdef HLOSERVE_WITH_AVX_VNNI
  if (has_avx2 && has.avx_vnni) found.push_back(kAvxVnni);
#endif
  if (has_avx2) found.push_back(kAvx2);
}
#elif defined(HLOSERVE_ARM) && defined(__linux__)
void add_vector_sets(std::vector<Isa>& found) {
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
#ifdef HLOSERVE_WITH_NEON_I8MM
  [[maybe_unused]] constexpr unsigned long kI8mmBit = 1 << 13, kBf16Bit = 1 << 14;  // Older C libraries do not name them.
  if (getauxval(AT_HWCAP2) & kI8mmBit) {
#ifdef HLOSERVE_WITH_NEON_BF16
    if (getauxval(AT_HWCAP2) & kBf16Bit) found.push_back(neon_bf16());
#endif
    found.push_back(neon_i8mm());
  }
#endif
  found.push_back(kNeon);
}
#elif defined(HLOSERVE_ARM) && defined(__APPLE__)
void add_vector_sets(std::vector<Isa>& found) { found.push_back(kNeon); }
#else
void add_vector_sets(std::vector<Isa>&) {}
#endif

}  // namespace

int64_t most_of_cache() {
  constexpr int64_t kLeast = 384 << 10;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 5 * 4, kLeast, 1 << 20);
  return bytes;
#else
  return kLeast;
#endif
}

void round_activations(const Isa& isa, Format format, Rounding rounding, const float* x, int64_t blocks, uint8_t* out, int tokens) {
  const int64_t stride = tokens * rounded_block_bytes(rounding);
  switch (rounding) {
    case Rounding::kNone:
      for (int64_t block = 0; block < blocks; ++block) std::memcpy(out + block * stride, x + block * kBlock, kBlock * sizeof(float));
      return;
    case Rounding::kBytes:
      return isa.quantise(format, x, blocks, reinterpret_cast<QuantisedBlock*>(out), tokens);
    case Rounding::kCoarseBytes:
      return isa.quantise_coarsely(x, blocks, reinterpret_cast<QuantisedBlock*>(out), tokens);
    case Rounding::kBfloat16:
    case Rounding::kTwoBfloat16:
      return isa.round_to_bfloat16(rounding, x, blocks, reinterpret_cast<uint16_t*>(out), stride / sizeof(uint16_t));
  }
}

const Isa* supported_isa(int index) {
  static const std::vector<Isa>& supported = *[] {
    auto* found = new std::vector<Isa>;  // Never destroyed: a kernel may still be running at exit.
    add_vector_sets(*found);
    found->push_back(kPortable);
    return found;
  }();
  return index >= 0 && index < static_cast<int>(supported.size()) ? &supported[index] : nullptr;
}

}  // namespace hloserve

extern "C" __attribute__((visibility("default"))) const char* hloserve_isa_name(int index) {
  const hloserve::Isa* isa = hloserve::supported_isa(index);
  return isa ? isa->name : nullptr;
}
