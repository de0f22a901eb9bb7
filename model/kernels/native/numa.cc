// The system calls behind model/kernels/numa.py. Each returns 0 or an errno.
#include "numa.h"

#include <atomic>
#include <cerrno>
#include <vector>

#include "threads.h"

#ifdef __linux__
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace hloserve {
namespace {

std::atomic<int> nodes{1};

}  // namespace

int numa_nodes() { return nodes.load(std::memory_order_relaxed); }

#ifdef __linux__
// Keeps the pool's threads that are one node's share of `threads` on that node's processors.
EXPORT int hloserve_pin_threads(int threads, int node, int node_count, const int* cpus, int cpu_count) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (int i = 0; i < cpu_count; ++i) CPU_SET(cpus[i], &mask);
  const Share share = share_of(node, node_count, threads < kMaxThreads ? threads : kMaxThreads);
  for (int thread = share.first ? share.first : 1; thread < share.first + share.count; ++thread) {
    if (const int error = pthread_setaffinity_np(worker_handle(thread), sizeof mask, &mask)) return error;
  }
  nodes = node_count;
  return 0;
}

// Moves one node's share of a matrix's panels to the node with that number. A memory policy would not do: it has no
// say in where a file's pages lie.
EXPORT int hloserve_move_panels(const uint8_t* matrix, int64_t panels, int64_t panel_bytes, int node, int node_count, int number) {
  constexpr int kMoveOwnPages = 1 << 1;  // MPOL_MF_MOVE
  const Share share = share_of(node, node_count, panels);
  const int64_t page_size = getpagesize();
  std::vector<const uint8_t*> pages;
  for (int64_t offset = 0; offset < share.count * panel_bytes; offset += page_size) {
    pages.push_back(matrix + share.first * panel_bytes + offset);
    static_cast<void>(*static_cast<const volatile uint8_t*>(pages.back()));  // Only a page that is mapped in moves.
  }
  std::vector<int> targets(pages.size(), number), statuses(pages.size());
  return syscall(SYS_move_pages, 0, pages.size(), pages.data(), targets.data(), statuses.data(), kMoveOwnPages) < 0 ? errno : 0;
}
#endif

}  // namespace hloserve
