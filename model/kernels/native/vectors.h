// Vector types and arithmetic for any width. The including file defines kLanes first.
//
// Each instruction set compiles its own copy, so all of this has internal linkage and uses no
// standard-library template: the linker could otherwise hand AVX-512 code to an AVX2 caller.
#pragma once

#include <cstdint>

#define INLINE inline __attribute__((always_inline))
// For a loop behind a chain of comparisons. Inlined, GCC takes it for rare, and even divides by 32 with a division.
#define OWN_FUNCTION __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace hloserve {
namespace {

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
typedef int8_t Codes __attribute__((vector_size(kLanes)));

// A tile of sums that stays in the registers has so many rows and columns.
constexpr int kTileRows = 6, kTileColumns = kTileVectors * kLanes;

template <int Count>
struct Constant {
  static constexpr int value = Count;
};

// Calls body(Constant<count>), for a count from 1 to Most.
template <int Most, typename Body>
INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// The layer that each instruction set supplies.
INLINE Floats multiply_add(Floats a, Floats b, Floats sum);
INLINE Floats widen_float16(Halves halves);
INLINE Floats widen_bfloat16(Halves halves);
INLINE Halves narrow_float16(Floats floats);
INLINE Ints widen_int8(const uint8_t* bytes);
INLINE Codes narrow_int8(Ints ints);
// In the dot products each lane holds four weights, and meets the same four activations. With SUMS_IN_SHORTS,
// dot_codes leaves two 16-bit sums in a lane, for add_pairs to widen before they can overflow.
INLINE Ints dot_bytes(Ints sum, Ints bytes, Ints activations);
#ifdef SUMS_IN_SHORTS
INLINE Ints dot_codes(Ints partial, Ints codes, Ints activations);
INLINE Ints add_pairs(Ints partial);
#endif

template <typename T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
INLINE void save(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// With 16 registers, a tile's sums leave room for only a few weights at a time. Left to itself, GCC loads the weights early
// and spills the sums. These three make it load and compute in the order of the source, and add in place.
template <typename Vector>
INLINE Vector pinned(Vector vector) {
#ifdef FEW_REGISTERS
  asm volatile("" : "+x"(vector));
#endif
  return vector;
}

// multiply_add, for one of a tile's sums.
INLINE Floats add_product(Floats a, Floats b, Floats sum) {
#ifdef FEW_REGISTERS
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

template <typename T>
INLINE void keep_in_memory([[maybe_unused]] const T& value) {
#ifdef FEW_REGISTERS
  asm volatile("" : : "r"(&value) : "memory");
#endif
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

// These touch only the first `count` floats, however few they are.
INLINE Floats load_some(const float* from, int64_t count, float filler = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load<Floats>(from);
#ifdef __AVX512F__
  return _mm512_mask_loadu_ps(splat(filler), (1 << (count > 0 ? count : 0)) - 1, from);
#else
  Floats some = splat(filler);
  for (int i = 0; i < count; ++i) some[i] = from[i];
  return some;
#endif
}

INLINE void save_some(float* to, int64_t count, Floats value) {
  if (__builtin_expect(count >= kLanes, 1)) return save(to, value);
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, (1 << (count > 0 ? count : 0)) - 1, value);
#else
  for (int i = 0; i < count; ++i) to[i] = value[i];
#endif
}

// Folds the lanes pairwise, halving the vector each time.
template <int Width = kLanes, typename T, typename Combine>
INLINE T fold(const T* lanes, Combine combine) {
  if constexpr (Width == 2) {
    return combine(lanes[0], lanes[1]);
  } else {
    typedef T Half __attribute__((vector_size(Width / 2 * sizeof(T))));
    T folded[Width / 2];
    save(folded, combine(load<Half>(lanes), load<Half>(lanes + Width / 2)));
    return fold<Width / 2>(folded, combine);
  }
}

template <typename T, typename Vector, typename Combine>
INLINE T fold_lanes(Vector vector, Combine combine) {
  T lanes[kLanes];
#ifdef __AVX512F__  // GCC would take the halves from memory, and keep a sum there throughout the loop that makes it.
  typedef T Half __attribute__((vector_size(sizeof(Vector) / 2)));
  save(lanes, combine((Half)_mm512_castps512_ps256((Floats)vector), (Half)_mm512_extractf32x8_ps((Floats)vector, 1)));
  return fold<kLanes / 2>(lanes, combine);
#else
  save(lanes, vector);
  return fold(lanes, combine);
#endif
}

template <typename T, typename Vector>
INLINE T sum_lanes(Vector vector) { return fold_lanes<T>(vector, [](auto a, auto b) { return a + b; }); }

template <typename T, typename Vector>
INLINE T largest_lane(Vector vector) { return fold_lanes<T>(vector, [](auto a, auto b) { return a > b ? a : b; }); }

// Lane i is the one at First + i / 2 * Step + i % 2 * Apart, among those of `a` followed by those of `b`.
template <int First, int Step, int Apart>
INLINE Floats shuffle(Floats a, Floats b) {
  Ints order{};
  UNROLL for (int i = 0; i < kLanes; ++i) order[i] = First + i / 2 * Step + i % 2 * Apart;
#ifdef __clang__
  Floats mixed;
  UNROLL for (int i = 0; i < kLanes; ++i) mixed[i] = (order[i] < kLanes ? a : b)[order[i] % kLanes];
  return mixed;
#else
  return __builtin_shuffle(a, b, order);
#endif
}

template <int Half>
INLINE Floats interleave(Floats a, Floats b) { return shuffle<Half * kLanes / 2, 1, kLanes>(a, b); }

// Interleaving the two halves, once for each bit of an index, transposes a square.
INLINE void transpose(Floats (&square)[kLanes]) {
  UNROLL for (int size = 1; size < kLanes; size *= 2) {
    Floats next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = interleave<1>(square[i], square[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Adding 1.5 * 2^23 pushes the fraction out of a float, and leaves the nearest integer in its low bits.
constexpr float kRounder = 12582912.0f;

INLINE Ints nearest_integer(Floats x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

// 2^n * e^r with |r| <= ln(2) / 2, where seven Taylor terms reach float32's precision. NaN stays NaN.
INLINE Floats exponential(Floats x) {
  const Floats clamped = smaller(splat(88.0f), larger(splat(-87.0f), x));
  const Ints n = nearest_integer(clamped * 1.44269504f);
  const Floats whole = __builtin_convertvector(n, Floats);
  // ln(2) in two parts, the first of which multiplies exactly.
  const Floats r = multiply_add(whole, splat(2.12194440e-4f), multiply_add(whole, splat(-0.693359375f), clamped));
  Floats series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (float term : kTerms) series = multiply_add(series, r, splat(term));
  return x < -87.0f ? Floats{} : series * (Floats)((Words)(n + 127) << 23);
}

// x becomes cap * tanh(x / cap), up to a whole number of vectors.
void soft_cap(float* x, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    save(x + i, cap - 2 * cap / (1.0f + exponential(load<Floats>(x + i) * (2 / cap))));
  }
}

}  // namespace
}  // namespace hloserve
