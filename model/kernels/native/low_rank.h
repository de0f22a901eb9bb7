// What LoRA adapters add to one matrix's products. The table's layout is in model/weights/adapters.py.
#pragma once

#include <optional>

#include "handler.h"

namespace hloserve {

using Choices = ffi::Buffer<ffi::S32, 1>;

// The arguments and the attribute that a kernel with adapters is given. All are empty if there are none.
struct Adapters {
  Choices chosen;  // For each token, 0 or 1 + the index of its adapter.
  ffi::AnyBuffer table;
  ffi::Span<const int64_t> places;  // [matrices][adapters][start, rank]
};

class LowRank {
 public:
  // For one of a kernel's `matrices`. Nothing unless every adapter's factors and every token's choice are in range.
  static std::optional<LowRank> of(const Adapters& adapters, int64_t index, int64_t matrices, int64_t rows,
                                   int64_t columns, int64_t tokens) {
    LowRank self;
    const int64_t count = adapters.places.size() / (2 * matrices), size = adapters.table.element_count();
    if (!count) return self;
    const ffi::DataType type = adapters.table.element_type();
    if ((type != ffi::F32 && type != ffi::BF16) || static_cast<int64_t>(adapters.chosen.element_count()) < tokens) return {};
    self.is_narrow_ = type == ffi::BF16;
    self.table_ = static_cast<const uint8_t*>(adapters.table.untyped_data());
    self.places_ = adapters.places.begin() + 2 * count * index;
    self.chosen_ = adapters.chosen.typed_data();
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

  // `x` is the token's row, padded with zeros to whole blocks.
  void shrink(const Isa& isa, int64_t token, const float* x) {
    if (chosen_[token]) isa.shrink(factors(token, 0), x, columns_, shrunk_.data() + token * stride_);
  }

  void expand(const Isa& isa, int64_t token, int64_t panel, float* products) const {
    if (chosen_[token]) isa.expand(factors(token, columns_ + panel * kPanel), shrunk_.data() + token * stride_, products);
  }

  // Starts to fetch what `expand` will read, so that it arrives during the base's product.
  void prefetch(int64_t token, int64_t panel) const {
    if (!chosen_[token]) return;
    const Factors up = factors(token, columns_ + panel * kPanel);
    for (int64_t byte = 0; byte < up.rank * kPanel * (is_narrow_ ? 2 : 4); byte += kLine) __builtin_prefetch(up.data + byte);
  }

 private:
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
