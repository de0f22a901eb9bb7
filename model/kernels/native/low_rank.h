// What LoRA adapters add to one matrix's products. The table's layout is in model/weights/adapters.py.
#pragma once

#include <optional>

#include "handler.h"

namespace hloserve {

// A step's adapters. Both pointers are null if it has none.
struct Adapters {
  const int32_t* chosen;  // For each token, 0 or 1 + the index of its adapter.
  const uint8_t* table;
  int64_t size;    // Of the table, in elements.
  bool is_narrow;  // Whether they are bfloat16, and not float32.
};

class LowRank {
 public:
  // `places` is [adapters][start, rank]. Nothing unless every adapter's factors and every token's choice are in range.
  static std::optional<LowRank> of(const Adapters& adapters, Numbers places, int64_t rows, int64_t columns, int64_t tokens) {
    LowRank self;
    const int64_t count = places.size() / 2, size = adapters.size;
    if (!count || !adapters.chosen) return self;
    self.is_narrow_ = adapters.is_narrow;
    self.table_ = adapters.table;
    self.places_ = places.begin();
    self.chosen_ = adapters.chosen;
    self.columns_ = ceil_div(columns, kBlock) * kBlock;
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t choice = self.chosen_[token];
      if (choice < 0 || choice > count) return {};
      if (!choice) continue;
      const int64_t start = self.places_[2 * choice - 2], rank = self.places_[2 * choice - 1];
      if (start < 0 || rank < 0 || start + rank * (self.columns_ + ceil_div(rows, kPanel) * kPanel) > size) return {};
      self.stride_ = std::max(self.stride_, rank);
    }
    self.shrunk_.resize(tokens * self.stride_);
    return self;
  }

  // Whether any token of the step has an adapter for this matrix.
  bool is_used() const { return stride_; }

  // `x` has the rows of the tokens from `first` to `end`, each padded with zeros to whole blocks.
  void shrink(const Isa& isa, int64_t first, int64_t end, const float* x) {
    for_each_adapter(first, end, [&](int64_t token, int64_t count) {
      isa.shrink({factors(token, 0), x + (token - first) * columns_, count, columns_, shrunk_.data() + token * stride_, stride_});
    });
  }

  // Adds to one panel's products for those tokens.
  void expand(const Isa& isa, int64_t first, int64_t end, int64_t panel, float* products, int64_t stride) const {
    for_each_adapter(first, end, [&](int64_t token, int64_t count) {
      isa.expand(factors(token, columns_ + panel * kPanel), shrunk_.data() + token * stride_, stride_, count, products + (token - first) * stride, stride);
    });
  }

  // Starts to fetch what `expand` will read, so that it arrives during the base's product.
  void prefetch(int64_t first, int64_t end, int64_t panel) const {
    for_each_adapter(first, end, [&](int64_t token, int64_t) {
      const Factors up = factors(token, columns_ + panel * kPanel);
      for (int64_t byte = 0; byte < up.rank * kPanel * (is_narrow_ ? 2 : 4); byte += kLine) __builtin_prefetch(up.data + byte);
      asm volatile("");  // Or GCC takes a function that only prefetches for one without effect, and drops its calls.
    });
  }

 private:
  // Calls use(token, count) for each stretch of tokens that have the same adapter.
  template <typename Use>
  void for_each_adapter(int64_t first, int64_t end, Use use) const {
    for (int64_t token = first, next; token < end; token = next) {
      for (next = token + 1; next < end && chosen_[next] == chosen_[token];) ++next;
      if (chosen_[token]) use(token, next - token);
    }
  }

  // Those of the token's adapter, from `offset` times its rank on.
  Factors factors(int64_t token, int64_t offset) const {
    const int64_t* place = places_ + 2 * (chosen_[token] - 1);
    return {table_ + (place[0] + offset * place[1]) * (is_narrow_ ? 2 : 4), place[1], is_narrow_};
  }

  const uint8_t* table_ = nullptr;
  const int64_t* places_ = nullptr;
  const int32_t* chosen_ = nullptr;
  bool is_narrow_ = false;
  int64_t columns_ = 0, stride_ = 0;
  std::vector<float> shrunk_;  // [tokens][stride_]: each token's row times its adapter's first factor.
};

}  // namespace hloserve
