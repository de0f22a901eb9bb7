#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "read_ahead.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace hloserve {
namespace {

// Long enough to bridge the host's work between two steps; after it an idle worker sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kFarBehind = 4;  // A thread is far behind while more than 1 / kFarBehind of its share is left.

// XLA flushes subnormals on its thread. Workers must round alike, or a result would depend on who computed it.
#if defined(__x86_64__)
uint64_t float_mode() { return _mm_getcsr() & ~0x3fu; }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

// Waits a few microseconds for `ready`, then offers the core to whoever else wants it.
template <typename Ready>
bool spin(Ready ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

thread_local ReadAhead* own_read_ahead = nullptr;  // Only workers have one.

// Each thread owns a range of the tasks and then helps with the others'. The caller waits only for
// workers that have joined in, so one that is asleep or has lost its core holds nobody up.
class Pool {
 public:
  void run(int threads, int64_t count, void (*task)(const void*, int64_t), const void* context, Help help) {
    std::lock_guard<std::mutex> only_job(job_mutex_);
    start_workers(threads - 1);
    job_ = {threads, task, context, float_mode(), help == Help::kAlways ? 0 : count / threads / kFarBehind};
    for (int i = 0; i < threads; ++i) {
      ranges_[i].next.store(count * i / threads, std::memory_order_relaxed);
      ranges_[i].end = count * (i + 1) / threads;
    }
    open_job_ = ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    work(0);
    open_job_ = 0;
    for (size_t worker = 1; worker <= workers_.size(); ++worker) {
      while (!spin([&] { return !is_helping_[worker].value; })) {
      }
    }
  }

  std::thread::native_handle_type handle(int thread) {
    std::lock_guard<std::mutex> only_job(job_mutex_);
    start_workers(thread);
    return workers_[thread - 1].native_handle();
  }

 private:
  struct Job {
    int threads;
    void (*task)(const void*, int64_t);
    const void* context;
    uint64_t float_mode;
    int64_t tail;  // So many of a range's last tasks are left to whoever took its first. It is less than any range.
  };
  struct alignas(128) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  struct alignas(128) Flag {
    std::atomic<bool> value{false};
  };

  void start_workers(size_t count) {
    while (workers_.size() < count) workers_.emplace_back(&Pool::serve, this, static_cast<int>(workers_.size()) + 1);
  }

  void work(int self) {
    const Job job = job_;
    for (int i = 0; i < job.threads; ++i) {
      Range& range = ranges_[(self + i) % job.threads];
      // Only a look, if it is finished: many threads can read a cache line at once, and they write it in turn.
      if (i && range.next.load(std::memory_order_relaxed) >= range.end - job.tail) continue;
      for (int64_t index; (index = range.next.fetch_add(1, std::memory_order_relaxed)) < range.end;) {
        job.task(job.context, index);
      }
    }
  }

  void serve(int self) {
    ReadAhead read_ahead;
    own_read_ahead = &read_ahead;
    for (uint64_t done = 0;;) {
      while (open_job_ <= done && read_ahead.advance()) {
      }
      await_job(done);
      read_ahead.start_job();
      is_helping_[self].value = true;
      if (const uint64_t job = open_job_) {
        done = job;
        if (float_mode() != job_.float_mode) set_float_mode(job_.float_mode);
        if (self < job_.threads) work(self);
      }
      is_helping_[self].value.store(false, std::memory_order_release);
    }
  }

  void await_job(uint64_t done) {
    const auto ready = [this, done] { return open_job_ > done; };
    while (!spin(ready)) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (std::chrono::steady_clock::now() < deadline) {
        if (spin(ready)) return;
      }
      std::unique_lock<std::mutex> lock(sleep_mutex_);
      ++sleepers_;
      // Any wake-up leads back to spinning: the job that caused it may be over, but more will follow.
      if (!ready()) wake_.wait(lock);
      --sleepers_;
    }
  }

  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
  uint64_t jobs_ = 0;
  std::atomic<int> sleepers_{0};
  alignas(128) std::atomic<uint64_t> open_job_{0};
  Job job_{};
  Flag is_helping_[kMaxThreads];
  Range ranges_[kMaxThreads];
};

Pool& pool() {
  static Pool* pool = new Pool;  // Never destroyed: its workers outlive main().
  return *pool;
}

// See benchmarks/tracing.py.
struct Trace {
  double *next = nullptr, *end = nullptr;
  bool is_in_loop = false;

  // False if there is no trace, or no room in it. A loop inside a task counts as part of that.
  bool run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    if (is_in_loop || count >= end - next) return false;
    is_in_loop = true;
    *next++ = static_cast<double>(count);
    auto start = std::chrono::steady_clock::now();
    for (int64_t index = 0; index < count; ++index) {
      task(context, index);
      const auto finish = std::chrono::steady_clock::now();
      *next++ = std::chrono::duration<double>(finish - start).count();
      start = finish;
    }
    is_in_loop = false;
    return true;
  }
} trace;

}  // namespace

std::thread::native_handle_type worker_handle(int thread) { return pool().handle(thread); }

void note_weights(const uint8_t* weights) {
  if (own_read_ahead) own_read_ahead->note(weights);
}

void run_tasks(int threads, int64_t count, void (*task)(const void*, int64_t), const void* context, Help help) {
  if (count && trace.run(count, task, context)) return;
  threads = static_cast<int>(std::min<int64_t>(std::min(threads, kMaxThreads), count));
  if (threads <= 1) {
    for (int64_t index = 0; index < count; ++index) task(context, index);
    return;
  }
  pool().run(threads, count, task, context, help);
}

}  // namespace hloserve

// From now on each loop runs on its caller's thread, and appends its count of tasks and their seconds to `buffer`.
extern "C" __attribute__((visibility("default"))) void hloserve_trace(double* buffer, int64_t size) {
  hloserve::trace = {buffer, buffer + size};
}
