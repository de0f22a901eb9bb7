// A model in software of the AVX-512, VNNI and AMX instructions that the kernels use, after the operations that Intel's
// manual gives for them. QEMU has none of these. It needs only AVX2, takes the place of their intrinsics, and aborts where
// a processor would fault. It does not flush subnormal numbers. modelled.py builds the kernels on it.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace model {
namespace {

struct Tile {
  int rows, row_bytes;  // Both 0 if it is not configured.
  uint8_t data[16][64];

  template <typename T>
  T at(int row, int index) const {
    T value;
    std::memcpy(&value, data[row] + index * sizeof(T), sizeof(T));
    return value;
  }

  template <typename T>
  void add(int row, int index, T value) {
    value += at<T>(row, index);
    std::memcpy(data[row] + index * sizeof(T), &value, sizeof(T));
  }
};

thread_local Tile tiles[8];

void require(bool condition) {
  if (!condition) std::abort();
}

Tile& configured(int number) {
  require(tiles[number].rows && tiles[number].row_bytes % 4 == 0);
  return tiles[number];
}

float widen(uint16_t bfloat16) {
  const uint32_t bits = uint32_t{bfloat16} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

void tile_release() { std::memset(tiles, 0, sizeof tiles); }

void tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  require(bytes[0] == 1);  // The palette.
  for (int i = 1; i < 64; ++i) require(!bytes[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));
  tile_release();
  for (int i = 0; i < 8; ++i) {
    tiles[i].rows = bytes[48 + i], tiles[i].row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
    require(tiles[i].rows <= 16 && tiles[i].row_bytes <= 64 && !tiles[i].rows == !tiles[i].row_bytes);
  }
}

void tile_zero(int number) { std::memset(configured(number).data, 0, sizeof Tile::data); }

__attribute__((noinline)) void tile_loadd(int number, const void* from, long stride) {
  Tile& tile = configured(number);
  for (int row = 0; row < tile.rows; ++row) std::memcpy(tile.data[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
}

void tile_stream_loadd(int number, const void* from, long stride) { tile_loadd(number, from, stride); }

__attribute__((noinline)) void tile_stored(int number, void* to, long stride) {
  const Tile& tile = configured(number);
  for (int row = 0; row < tile.rows; ++row) std::memcpy(static_cast<char*>(to) + row * stride, tile.data[row], tile.row_bytes);
}

template <typename Body>
void for_each_sum(int sums, int left, int right, Body body) {
  Tile &c = configured(sums), &a = configured(left), &b = configured(right);
  require(sums != left && sums != right && left != right);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) body(c, a, b, m, n);
  }
}

__attribute__((noinline)) void tile_dpbsud(int sums, int left, int right) {
  for_each_sum(sums, left, right, [](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    for (int i = 0; i < a.row_bytes; ++i) c.add<int32_t>(m, n, a.at<int8_t>(m, i) * b.at<uint8_t>(i / 4, 4 * n + i % 4));
  });
}

// The even and the odd columns have a sum each, and the two are added to each other first.
__attribute__((noinline)) void tile_dpbf16ps(int sums, int left, int right) {
  for_each_sum(sums, left, right, [](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    float parts[2] = {};
    for (int i = 0; i < a.row_bytes / 2; ++i) parts[i % 2] += widen(a.at<uint16_t>(m, i)) * widen(b.at<uint16_t>(i / 2, 2 * n + i % 2));
    c.add<float>(m, n, parts[0] + parts[1]);
  });
}

// The bits of a register, as lanes of any type.
template <typename T, int Bytes = 64>
struct Lanes {
  static constexpr int kCount = Bytes / sizeof(T);

  T lanes[kCount];

  template <typename Vector>
  Lanes(const Vector& vector) {
    static_assert(sizeof vector == Bytes);
    std::memcpy(lanes, &vector, Bytes);
  }

  T operator[](int index) const { return lanes[index]; }
};

// The register whose lanes, of type T, are lane(0), lane(1) and so on. Inlined, it would take minutes to compile.
template <typename T, typename Vector = __m512i, typename Lane>
__attribute__((noinline)) Vector each(Lane lane) {
  T lanes[sizeof(Vector) / sizeof(T)];
  for (size_t i = 0; i < sizeof(Vector) / sizeof(T); ++i) lanes[i] = lane(i);
  Vector vector;
  std::memcpy(&vector, lanes, sizeof vector);
  return vector;
}

using Floats = Lanes<float>;
using Bytes = Lanes<int8_t>;
using UnsignedBytes = Lanes<uint8_t>;
using Shorts = Lanes<int16_t>;
using UnsignedShorts = Lanes<uint16_t>;
using Words = Lanes<uint32_t>;

#define FLOATS(lane) each<float, __m512>([&](int i) { return lane; })
#define INTEGERS(type, lane) each<type>([&](int i) { return lane; })

int16_t saturate(int32_t value) { return value < INT16_MIN ? INT16_MIN : value > INT16_MAX ? INT16_MAX : value; }

__m512 max_ps(Floats a, Floats b) { return FLOATS(a[i] > b[i] ? a[i] : b[i]); }
__m512 min_ps(Floats a, Floats b) { return FLOATS(a[i] < b[i] ? a[i] : b[i]); }
__m512 fmadd_ps(Floats a, Floats b, Floats c) { return FLOATS(__builtin_fmaf(a[i], b[i], c[i])); }
__m512 mask_loadu_ps(Floats others, __mmask16 mask, const float* from) { return FLOATS(mask >> i & 1 ? from[i] : others[i]); }

__attribute__((noinline)) void mask_storeu_ps(float* to, __mmask16 mask, Floats a) {
  for (int i = 0; i < a.kCount; ++i) {
    if (mask >> i & 1) to[i] = a[i];
  }
}

__m512 cvtph_ps(Lanes<uint16_t, 32> a) { return FLOATS(_cvtsh_ss(a[i])); }
__m512i cvtepi8_epi32(Lanes<int8_t, 16> a) { return INTEGERS(int32_t, a[i]); }
__m512i cvtepu16_epi32(Lanes<uint16_t, 32> a) { return INTEGERS(int32_t, a[i]); }
__m128i cvtepi32_epi8(Words a) { return each<uint8_t, __m128i>([&](int i) { return a[i]; }); }

__m256i cvtps_ph(Floats a, int rounding) {
  require(rounding == _MM_FROUND_TO_NEAREST_INT);
  return each<uint16_t, __m256i>([&](int i) { return _cvtss_sh(a[i], _MM_FROUND_TO_NEAREST_INT); });
}

__m512i set1_epi16(int16_t value) { return INTEGERS(int16_t, value); }
__m512i broadcast_i32x4(Lanes<uint32_t, 16> a) { return INTEGERS(uint32_t, a[i % 4]); }
__m512i abs_epi8(Bytes a) { return INTEGERS(uint8_t, a[i] < 0 ? -a[i] : a[i]); }
__m512i add_epi16(Shorts a, Shorts b) { return INTEGERS(uint16_t, a[i] + b[i]); }
__m512i madd_epi16(Shorts a, Shorts b) { return INTEGERS(uint32_t, uint32_t(a[2 * i] * b[2 * i]) + a[2 * i + 1] * b[2 * i + 1]); }
__m512i maddubs_epi16(UnsignedBytes a, Bytes b) { return INTEGERS(int16_t, saturate(a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1])); }
__m512i mask_blend_epi8(__mmask64 mask, Bytes a, Bytes b) { return INTEGERS(int8_t, mask >> i & 1 ? b[i] : a[i]); }
__m512i mask_sub_epi8(Bytes others, __mmask64 mask, Bytes a, Bytes b) { return INTEGERS(uint8_t, mask >> i & 1 ? a[i] - b[i] : others[i]); }
__m512i shuffle_epi8(Bytes a, Bytes order) { return INTEGERS(int8_t, order[i] < 0 ? 0 : a[i / 16 * 16 + order[i] % 16]); }
__m512i mask_shuffle_epi8(Bytes others, __mmask64 mask, Bytes a, Bytes order) { return mask_blend_epi8(mask, others, shuffle_epi8(a, order)); }

__attribute__((noinline)) __mmask64 movepi8_mask(Bytes a) {
  __mmask64 mask = 0;
  for (int i = 0; i < a.kCount; ++i) mask |= __mmask64{a[i] < 0} << i;
  return mask;
}

// The odd elements' product is added first, and then the even ones'.
__m256 extractf32x8_ps(Floats floats, int half) {
  __m256 part;
  std::memcpy(&part, reinterpret_cast<const char*>(&floats) + half * sizeof part, sizeof part);
  return part;
}

__m256 castps512_ps256(Floats floats) { return extractf32x8_ps(floats, 0); }

__m512 dpbf16_ps(Floats sum, UnsignedShorts a, UnsignedShorts b) {
  const auto add = [&](int index, float to) { return __builtin_fmaf(widen(a[index]), widen(b[index]), to); };
  return FLOATS(add(2 * i, add(2 * i + 1, sum[i])));
}

// The instructions that the kernels write in assembly, with the operands in Intel's order. The first is also the result.
template <typename Vector>
Vector vpdpbusd(Vector sums, Lanes<uint8_t, sizeof(Vector)> a, Lanes<int8_t, sizeof(Vector)> b) {
  const auto product = [&](int index) { return a[index] * b[index]; };
  return sums + each<int32_t, Vector>([&](int i) { return product(4 * i) + product(4 * i + 1) + product(4 * i + 2) + product(4 * i + 3); });
}

template <typename Vector>
Vector vfmadd231ps(Vector first, Floats second, Floats third) { return (Vector)fmadd_ps(second, third, first); }

#undef FLOATS
#undef INTEGERS

}  // namespace
}  // namespace model
