// How a product is divided among threads: into tasks that each take a slab of rows through one or two panels.
#pragma once

#include <vector>

#include "numa.h"
#include "scratch.h"
#include "threads.h"

namespace hloserve {

// Consecutive rows of a product that meet the same expert's matrix. A dense layer has one run.
struct Run {
  int64_t expert, first, count;

  int64_t end() const { return first + count; }
};

// Cuts a run into so many of nearly equal size, each a multiple of `unit` rows but for the last. With too few units, some are empty.
inline std::vector<Run> cut(const Run& run, int64_t count, int64_t unit) {
  const int64_t units = ceil_div(run.count, unit);
  std::vector<Run> parts(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = units * i / count * unit, end = units * (i + 1) / count * unit;
    parts[i] = {run.expert, run.first + begin, std::min(end, run.count) - begin};
  }
  return parts;
}

// A thread that has rows of its own reads only the activations that it wrote itself, which saves trips between the cores'
// caches. But it reads and unpacks all the weights. So many rows for each thread pay for that. It takes twice as many
// if both sides of the matrix are long, since those trips are then less of the whole.
constexpr int64_t kLeastOwnRows = 32, kLongSide = 1024;

inline bool threads_own_rows(int threads, const Matrix& matrix, const std::vector<Run>& runs) {
  const int64_t least = std::min(matrix.rows, matrix.columns) < kLongSide ? kLeastOwnRows : 2 * kLeastOwnRows;
  return threads > 1 && runs.size() == 1 && runs.front().count >= least * threads;
}

class Schedule {
 public:
  // `panels` counts those of each matrix.
  Schedule(std::vector<int64_t> panels, int panels_in_task) : panels_(std::move(panels)), panels_in_task_(panels_in_task) {
    for (int node = 0; node < nodes_; ++node) tasks_in_slab_ += tasks_of(node);
  }

  int64_t tasks_in_slab() const { return tasks_in_slab_; }
  const std::vector<Run>& slabs() const { return slabs_; }

  void add_slabs(const Run& run, int64_t count, int64_t unit) {
    for (const Run& slab : cut(run, count, unit)) slabs_.push_back(slab);
  }

  // As add_slabs, for the only run, of which each thread gets an equal share.
  void add_own_slabs(int threads, const Run& run, int64_t count, int64_t unit) {
    constexpr int64_t kShareUnit = 4;  // The inner loops are quickest on a multiple of this.
    for (const Run& share : cut(run, threads, kShareUnit)) add_slabs(share, ceil_div(count, threads), unit);
    help_ = Help::kIfFarBehind;
  }

  // Calls body(matrix, panels, slab) for each task.
  template <typename Body>
  void run(int threads, const Body& body) const {
    const int64_t slabs = slabs_.size();
    parallel_for(threads, slabs * tasks_in_slab_, [&](int64_t index) {
      // The tasks come node by node, as the threads do, and a node's have only its share of each matrix.
      int node = 0;
      while (index >= slabs * tasks_of(node)) index -= slabs * tasks_of(node++);
      const int64_t own = tasks_of(node);
      int64_t task = index % own;
      size_t matrix = 0;
      while (task >= tasks_of(node, matrix)) task -= tasks_of(node, matrix++);
      const Share share = share_of(node, nodes_, panels_[matrix]);
      const int64_t before = task * panels_in_task_;
      body(matrix, Panels{share.first + before, static_cast<int>(std::min<int64_t>(panels_in_task_, share.count - before))}, slabs_[index / own]);
    }, help_);
  }

 private:
  // A node's tasks in one slab, for one matrix and for all.
  int64_t tasks_of(int node, size_t matrix) const {
    const int64_t own = share_of(node, nodes_, panels_[matrix]).count;
    return panels_in_task_ == 2 ? ceil_div(own, 2) : own;
  }
  int64_t tasks_of(int node) const {
    if (nodes_ == 1 && tasks_in_slab_) return tasks_in_slab_;
    int64_t tasks = 0;
    for (size_t matrix = 0; matrix < panels_.size(); ++matrix) tasks += tasks_of(node, matrix);
    return tasks;
  }

  std::vector<int64_t> panels_;
  int panels_in_task_, nodes_ = numa_nodes();
  int64_t tasks_in_slab_ = 0;
  std::vector<Run> slabs_;
  Help help_ = Help::kAlways;
};

}  // namespace hloserve
