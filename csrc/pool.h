// A fork-join thread pool with scratch memory, for one caller at a time.
//
// A job ends when its items are done, not when every worker has arrived, so a worker that the
// system has put to sleep holds nobody up unless it holds an item.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace specfast {

// Uninitialised memory that only grows. Growing drops the contents.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_) {
      data_.reset(new Line[2 * lines]);
      lines_ = 2 * lines;
    }
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> data_;
  size_t lines_ = 0;
};

// Equal slices of scratch memory, one for each thread.
template <class T>
struct PerThread {
  T* data;
  size_t stride;
  T* operator[](int thread) const { return data + thread * stride; }
};

class Pool {
 public:
  explicit Pool(int threads) : threads_(threads), ranges_(threads) {
    try {
      for (int thread = 1; thread < threads; thread++)
        workers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {  // A thread fails to start when there is no room for its stack.
      stop();
      throw std::bad_alloc();
    }
  }
  ~Pool() { stop(); }

  int threads() const { return threads_; }

  template <class T>
  T* shared(size_t count) {
    return shared_.get<T>(count);
  }

  template <class T>
  PerThread<T> per_thread(size_t count) {
    size_t stride = (count + 63) / 64 * 64;
    return {private_.get<T>(stride * threads_), stride};
  }

  // Calls body(item, thread) for each item below `count`; the body must not throw.
  // A thread takes at least `grain` neighbouring items at a time.
  template <class Body>
  void run(int64_t count, int64_t grain, const Body& body) {
    if (count <= grain || threads_ == 1) {
      for (int64_t item = 0; item < count; item++) body(item, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int64_t item, int thread) {
      (*static_cast<const Body*>(erased))(item, thread);
    };
    done_.store(0, std::memory_order_relaxed);
    grain_.store(grain, std::memory_order_relaxed);
    for (int thread = threads_ - 1; thread >= 0; thread--)
      ranges_[thread].items.store(pack(count * thread / threads_, count * (thread + 1) / threads_));
    if (sleepers_.load() > 0) wake();
    work(0);
    for (int spins = 0; done_.load(std::memory_order_acquire) != count; spins++) relax(spins);
  }

 private:
  // A worker spins for longer than the caller pauses between two passes, since waking it is slow.
  static constexpr std::chrono::microseconds kAwake{2000};
  static constexpr int kSpinsBeforeYield = 1000;

  struct alignas(64) Range {
    std::atomic<uint64_t> items{0};
  };
  static uint64_t pack(int64_t begin, int64_t end) { return uint64_t(end) << 32 | begin; }
  static int64_t begin(uint64_t items) { return items & 0xffffffff; }
  static int64_t end(uint64_t items) { return items >> 32; }

  static void relax(int spins) {
    if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  // A thread walks its own range from the front, in one unbroken stream of memory. Then it helps
  // with the others' from the back.
  void work(int thread) {
    int64_t done = 0;
    for (int offset = 0; offset < threads_; offset++) {
      std::atomic<uint64_t>& range = ranges_[(thread + offset) % threads_].items;
      for (uint64_t items = range.load(); begin(items) < end(items); items = range.load()) {
        int64_t left = end(items) - begin(items);
        int64_t take = std::min(std::max(left / 3, grain_.load(std::memory_order_relaxed)), left);
        int64_t first = offset ? end(items) - take : begin(items);
        uint64_t rest = offset ? pack(begin(items), first) : pack(first + take, end(items));
        if (!range.compare_exchange_weak(items, rest)) continue;
        for (int64_t item = first; item < first + take; item++) call_(body_, item, thread);
        done += take;
      }
    }
    if (done) done_.fetch_add(done, std::memory_order_release);
  }

  bool wanted(int thread) const {
    uint64_t items = ranges_[thread].items.load();
    return begin(items) < end(items) || stopping_.load();
  }

  void serve(int thread) {
    while (!stopping_.load()) {
      work(thread);
      std::chrono::steady_clock::time_point since;
      for (int spins = 0; !wanted(thread); spins++) {
        relax(spins);
        if (spins == kSpinsBeforeYield) since = std::chrono::steady_clock::now();
        if (spins > kSpinsBeforeYield && std::chrono::steady_clock::now() - since > kAwake) {
          sleep(thread);
          break;
        }
      }
    }
  }

  void sleep(int thread) {
    std::unique_lock<std::mutex> lock(mutex_);
    sleepers_++;
    if (!wanted(thread)) alarm_.wait(lock);
    sleepers_--;
  }

  void wake() {
    std::lock_guard<std::mutex> lock(mutex_);
    alarm_.notify_all();
  }

  void stop() {
    stopping_.store(true);
    wake();
    for (auto& worker : workers_) worker.join();
  }

  alignas(64) std::atomic<int64_t> grain_{1};
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t, int) = nullptr;
  alignas(64) std::atomic<int64_t> done_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  const int threads_;
  std::vector<Range> ranges_;
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::vector<std::thread> workers_;
  Scratch shared_, private_;
};

}  // namespace specfast
