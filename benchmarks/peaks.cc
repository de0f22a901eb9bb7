// Measures this machine's read bandwidth and arithmetic peaks on THREADS threads, and prints them as JSON.
// Build with -O2 -march=native -pthread.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512VNNI__)
constexpr int kBytes = 64;
#define REGISTER "v"
#define FLOAT_PRODUCT "vfmadd231ps %2, %2, %0"
#define BYTE_PRODUCT "vpdpbusd %2, %2, %0"
#elif defined(__AVX512BW__)
constexpr int kBytes = 64;
#define REGISTER "v"
#define FLOAT_PRODUCT "vfmadd231ps %2, %2, %0"
#define BYTE_PRODUCT "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#define REGISTER "x"
#define FLOAT_PRODUCT "vfmadd231ps %2, %2, %0"
#define BYTE_PRODUCT "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
#else
constexpr int kBytes = 16;
#define REGISTER "w"
#define FLOAT_PRODUCT "fmla %0.4s, %2.4s, %2.4s"
#define BYTE_PRODUCT "sdot %0.4s, %2.16b, %2.16b"
#endif

typedef int Vector __attribute__((vector_size(kBytes)));

template <typename Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int repeat = 0; repeat < 3; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int i = 0; i < threads; ++i) pool.emplace_back(work, i);
    for (std::thread& thread : pool) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// The best of several access patterns, since one stream a thread does not saturate memory.
double bandwidth(int threads) {
  constexpr size_t kSize = size_t{1} << 30, kAhead = 4096;
  char* memory = static_cast<char*>(mmap(nullptr, kSize + kAhead, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, kSize, MADV_HUGEPAGE);
  std::memset(memory, 1, kSize);
  double best = 0;
  for (size_t streams : {1, 2, 4, 8, 16}) {
    const size_t length = kSize / threads / streams / 64 * 64;
    best = std::max(best, length * streams * threads / best_seconds(threads, [=](int thread) {
      long sum = 0;
      for (size_t offset = 0; offset < length; offset += 64) {
        for (size_t stream = 0; stream < streams; ++stream) {
          const char* line = memory + (thread * streams + stream) * length + offset;
          __builtin_prefetch(line + kAhead);
          sum += *line;
        }
      }
      asm volatile("" : : "r"(sum));
    }));
  }
  return best;
}

// Twelve independent sums keep every pipeline full.
#define STEP(instruction, sum) asm volatile(instruction : "+" REGISTER(sum), "=&" REGISTER(spare) : REGISTER(input));
#define THREE(instruction, a, b, c) STEP(instruction, a) STEP(instruction, b) STEP(instruction, c)
#define PRODUCTS_PER_SECOND(instruction, width)                                                        \
  (12.0 * kRounds * (width) * threads / best_seconds(threads, [](int) {                                \
     Vector a{}, b{}, c{}, d{}, e{}, f{}, g{}, h{}, i{}, j{}, k{}, l{}, input{}, spare;                \
     for (long round = 0; round < kRounds; ++round) {                                                  \
       THREE(instruction, a, b, c) THREE(instruction, d, e, f) THREE(instruction, g, h, i) THREE(instruction, j, k, l) \
     }                                                                                                 \
   }))

int main(int, char** arguments) {
  constexpr long kRounds = 20000000;
  const int threads = std::atoi(arguments[1]);
  const double floats = PRODUCTS_PER_SECOND(FLOAT_PRODUCT, kBytes / 4);
#ifdef __AVX512BF16__
  const double bfloat16s = std::max(floats, PRODUCTS_PER_SECOND("vdpbf16ps %2, %2, %0", kBytes / 2));
#else
  const double bfloat16s = floats;
#endif
  std::printf("{\"bytes\": %.4g, \"float_products\": %.4g, \"bfloat16_products\": %.4g, \"byte_products\": %.4g}\n",
              bandwidth(threads), floats, bfloat16s, PRODUCTS_PER_SECOND(BYTE_PRODUCT, kBytes));
}
