// A model in software of the AMX and AVX-512 BF16 instructions that the kernels use, after the operations that Intel's
// manual gives for them. QEMU has neither. It takes the place of their intrinsics, and aborts where a processor would
// fault. It does not flush subnormal numbers.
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

void release() { std::memset(tiles, 0, sizeof tiles); }

void load_config(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  require(bytes[0] == 1);  // The palette.
  for (int i = 1; i < 64; ++i) require(!bytes[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));
  release();
  for (int i = 0; i < 8; ++i) {
    tiles[i].rows = bytes[48 + i], tiles[i].row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
    require(tiles[i].rows <= 16 && tiles[i].row_bytes <= 64 && !tiles[i].rows == !tiles[i].row_bytes);
  }
}

void zero(int number) { std::memset(configured(number).data, 0, sizeof Tile::data); }

__attribute__((noinline)) void load(int number, const void* from, long stride) {
  Tile& tile = configured(number);
  for (int row = 0; row < tile.rows; ++row) std::memcpy(tile.data[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
}

__attribute__((noinline)) void store(int number, void* to, long stride) {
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

__attribute__((noinline)) void dot_signed_by_unsigned(int sums, int left, int right) {
  for_each_sum(sums, left, right, [](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    for (int i = 0; i < a.row_bytes; ++i) c.add<int32_t>(m, n, a.at<int8_t>(m, i) * b.at<uint8_t>(i / 4, 4 * n + i % 4));
  });
}

// The even and the odd columns have a sum each, and the two are added to each other first.
__attribute__((noinline)) void dot_bfloat16(int sums, int left, int right) {
  for_each_sum(sums, left, right, [](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    float parts[2] = {};
    for (int i = 0; i < a.row_bytes / 2; ++i) parts[i % 2] += widen(a.at<uint16_t>(m, i)) * widen(b.at<uint16_t>(i / 2, 2 * n + i % 2));
    c.add<float>(m, n, parts[0] + parts[1]);
  });
}

#ifdef __AVX512BF16__
// The odd elements' product is added first, and then the even ones'.
__m512 dot_pairs(__m512 sum, __m512bh a, __m512bh b) {
  const auto odd = [](__m512bh x) { return (__m512)_mm512_slli_epi32(_mm512_srli_epi32((__m512i)x, 16), 16); };
  const auto even = [](__m512bh x) { return (__m512)_mm512_slli_epi32((__m512i)x, 16); };
  return _mm512_fmadd_ps(even(a), even(b), _mm512_fmadd_ps(odd(a), odd(b), sum));
}
#endif

}  // namespace
}  // namespace model

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig model::load_config
#define _tile_release model::release
#define _tile_zero model::zero
#define _tile_loadd model::load
#define _tile_stream_loadd model::load
#define _tile_stored model::store
#define _tile_dpbsud model::dot_signed_by_unsigned
#define _tile_dpbf16ps model::dot_bfloat16
#define _mm512_dpbf16_ps model::dot_pairs
