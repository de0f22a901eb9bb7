// A parallel loop on threads of our own. XLA's pool may run a task inline, and takes too long to wake
// for kernels that last a few microseconds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <thread>

namespace hloserve {

constexpr int kMaxThreads = 256;
constexpr int64_t kTasksForEachThread = 4;  // With fewer, the last task to finish leaves the other threads idle for long.

// The handle of one of the pool's threads, which is started if need be. They count from 1, since the caller is thread 0.
std::thread::native_handle_type worker_handle(int thread);

// Says that the calling task starts to read these weights. See read_ahead.h.
void note_weights(const uint8_t* weights);

// When a thread that has finished its share helps with another's. Where the data of a share is in its owner's cache, moving
// it there and back costs more than a short wait. A much slower core must still get help.
enum class Help { kAlways, kIfFarBehind };

void run_tasks(int threads, int64_t count, void (*task)(const void* context, int64_t index), const void* context, Help);

// Calls body(i) for each i in [0, count). Thread t starts on share t of the indices, and takes them in rising order, so
// it reads memory in one stream.
template <typename Body>
void parallel_for(int threads, int64_t count, const Body& body, Help help = Help::kAlways) {
  run_tasks(threads, count, [](const void* context, int64_t i) { (*static_cast<const Body*>(context))(i); }, &body, help);
}

// Calls body(row) for each row, with enough of them in a task to be worth handing to another thread.
template <typename Body>
void for_each_row(int threads, int64_t rows, int64_t floats_in_row, const Body& body) {
  constexpr int64_t kTaskFloats = 4096;
  const int64_t step = 1 + (kTaskFloats - 1) / std::max<int64_t>(1, floats_in_row);
  parallel_for(threads, (rows + step - 1) / step, [&](int64_t task) {
    for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
  });
}

}  // namespace hloserve
