// Gathers the inner loops for encoders and tuned modules, as compiled for the including file's instruction set.
#pragma once

#include "flash_tiles.h"
#include "winograd_tiles.h"

namespace hloserve {
namespace {

constexpr DenseIsa kDenseIsa{kLanes,   multiply_strip<false>, multiply_strip<true>, decode,          round_to_bytes, map_row,
                             finish<>, attend_block,          sum_window,           transform_patch, transform_sums};

}  // namespace
}  // namespace hloserve
