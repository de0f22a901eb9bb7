// NUMA nodes. The threads are divided among them in order, and so are the panels of every matrix.
#pragma once

#include <cstdint>

namespace hloserve {

// That the threads are spread over: 1, until model/kernels/numa.py says otherwise.
int numa_nodes();

struct Share {
  int64_t first, count;
};

constexpr Share share_of(int node, int nodes, int64_t items) {
  if (nodes == 1) return {0, items};  // Each task asks, and divisions are slow.
  return {items * node / nodes, items * (node + 1) / nodes - items * node / nodes};
}

}  // namespace hloserve
