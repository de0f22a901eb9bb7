// Gathers the inner loops, as compiled for the including file's instruction set.
#pragma once

#include "attention_tiles.h"
#include "dense_set.h"
#include "linear_tiles.h"
#include "low_rank_tiles.h"

namespace hloserve {
namespace {

constexpr Isa make_isa(const char* name) {
  static_assert(kFloatGroup <= kMaxGroup && kQueryGroup <= kMaxQueries);
  return {name, kQueryGroup, intake, normalise, quantise, multiply, gate, soft_cap,
          store, attend, merge, shrink, expand, kDenseIsa};
}

}  // namespace
}  // namespace hloserve
