// Runs the numbered tasks of one phase on all cores, the calling thread among them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "thread_affinity.h"

// Each thread works through a range of its own, so that it reads weights in order, and then takes
// tasks from the back of the others. A phase ends when its tasks are done, not when every thread
// has turned up, so a thread that has lost its core between tasks holds up no one.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : ranges_(threads), affinities_(threads) {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
  }

  ~ThreadPool() {
    closing_ = true;
    ++phase_;
    wake();
    for (auto& helper : helpers_) helper.join();
  }

  // Phases are run from inside such a job.
  template <class Job>
  void lead(const Job& job) {
    job();
    affinities_[0].end();
  }

  // Calls task(number, thread) for every number below count.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    task_ = &task;
    call_ = [](const void* task, int number, int thread) { (*static_cast<const Task*>(task))(number, thread); };
    affinities_[0].begin();
    unfinished_ = count;
    const uint64_t threads = ranges_.size();
    for (uint64_t t = 0; t < threads; ++t) ranges_[t].bounds = (count * t / threads) << 32 | count * (t + 1) / threads;
    ++phase_;
    wake();
    work(0);
    await([this] { return unfinished_ == 0; }, [this] {
      for (size_t t = 1; t < affinities_.size() && !affinities_[t].lend_core(); ++t) continue;
    });
  }

 private:
  struct alignas(64) Range {
    std::atomic<uint64_t> bounds{0};  // the first task in the high half, the end in the low half

    int take(bool front) {
      uint64_t seen = bounds.load();
      while (seen >> 32 < uint32_t(seen))
        if (bounds.compare_exchange_weak(seen, front ? seen + (1ull << 32) : seen - 1))
          return front ? seen >> 32 : uint32_t(seen) - 1;
      return -1;
    }
  };

  void help(int thread) {
    for (uint64_t seen = 0; !closing_;) {
      await([&] { return phase_ != seen || closing_; }, [this] { affinities_[0].swap_cores(); });
      seen = phase_;
      affinities_[thread].begin();
      work(thread);
      affinities_[thread].end();
    }
  }

  void work(int thread) {
    int done = 0;
    for (size_t offset = 0; offset < ranges_.size(); ++offset) {
      Range& range = ranges_[(thread + offset) % ranges_.size()];
      for (int number; (number = range.take(offset == 0)) >= 0; ++done) call_(task_, number, thread);
    }
    if (done && (unfinished_ -= done) == 0 && thread != 0) wake();
  }

  // Spins over the gaps between phases. In a longer wait the thread awaited may be queued on this very
  // core, so yield, or on another, so rescue it. In a longer one still the step is over, so sleep.
  template <class Condition, class Rescue>
  void await(const Condition& holds, const Rescue& rescue) {
    using namespace std::chrono;
    const auto began = steady_clock::now();
    for (auto patience = microseconds(30); !holds();) {
      const auto waited = steady_clock::now() - began;
      if (waited > patience) rescue(), patience *= 2;
      if (waited > microseconds(10)) std::this_thread::yield();
      if (waited < microseconds(500)) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      woken_.wait(lock, holds);
      --sleepers_;
    }
  }

  void wake() {
    if (sleepers_ == 0) return;
    { std::lock_guard<std::mutex> lock(mutex_); }
    woken_.notify_all();
  }

  std::vector<Range> ranges_;
  std::vector<ThreadAffinity> affinities_;
  std::vector<std::thread> helpers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(64) std::atomic<uint64_t> phase_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};
