// Gathers the inner loops, as compiled for the including file's instruction set.
#pragma once

#include "attention_tiles.h"
#include "flash_tiles.h"
#include "linear_tiles.h"
#include "low_rank_tiles.h"
#include "recurrence_tiles.h"
#include "winograd_tiles.h"

namespace hloserve {
namespace {

constexpr Isa make_isa(const char* name) {
  static_assert(kFloatGroup <= kMaxGroup && kQueryGroup <= kMaxQueries);
  return {name, kLanes, kQueryGroup, intake, quantise, multiply, multiply_rows, widen, map_row, finish<>, sum_window,
          transform_patch, transform_sums, attend_block, rotate, store, attend, merge, shrink, expand, recur};
}

}  // namespace
}  // namespace hloserve
