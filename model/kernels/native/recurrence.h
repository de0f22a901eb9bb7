// What gated linear attention asks of an instruction set.
#pragma once

#include <cstdint>

namespace hloserve {

// One token of one head. See Recurrence in model/kernels/interface.py.
struct HeadToken {
  const float *query, *key, *decay;  // [depth]
  const float *value, *rate;         // [width]. Without a rate it is null.
  const float* before;               // [depth][width], or null for zeros.
  float* after;                      // It may be `before`.
  float* out;
  int64_t depth, width;
};

}  // namespace hloserve
