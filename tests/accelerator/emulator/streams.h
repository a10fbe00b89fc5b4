// The device's timeline: streams that run queued work in order, behind the host.
// The functions in which a host blocks carry CUDA's names, so native stacks look like a GPU job's.
#pragma once

#include <c10/util/Exception.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace emulated {

using Clock = std::chrono::steady_clock;
constexpr size_t kLaunchQueue = 1024;
constexpr int kStreams = 64;

inline std::atomic<bool> faulted{false};

// For tests of what a recorder may do: how often events were used, and a driver that is wedged.
inline std::atomic<int> event_calls{0};
inline std::atomic<bool> queries_block{false};

inline void raise_if_faulted() {
  TORCH_CHECK(!faulted, "CUDA error: an illegal memory access was encountered");
}

// A point on a stream, and the time at which the stream reached it.
struct Mark {
  std::atomic<bool> reached{false};
  Clock::time_point time;
};

inline void nap() { std::this_thread::sleep_for(std::chrono::microseconds(500)); }

class Stream {
 public:
  void push(std::function<void()> work) {
    std::unique_lock lock(mutex_);
    if (!std::exchange(started_, true)) std::thread([this] { run(); }).detach();
    while (queue_.size() >= kLaunchQueue && !faulted)
      changed_.wait_for(lock, std::chrono::milliseconds(10));
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }

  std::shared_ptr<Mark> mark() {
    auto mark = std::make_shared<Mark>();
    push([mark] { mark->time = Clock::now(), mark->reached = true; });
    return mark;
  }

  void wait_for(std::shared_ptr<Mark> mark) {
    push([mark] {
      while (!mark->reached) nap();
    });
  }

  bool idle() {
    std::lock_guard lock(mutex_);
    return queue_.empty();
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return !queue_.empty() && !faulted; });
      auto work = queue_.front();
      lock.unlock();
      work();
      lock.lock();
      queue_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool started_ = false;
};

inline Stream* const streams = new Stream[kStreams];  // never freed: their threads outlive exit
inline thread_local int current_stream = 0;

inline int new_stream() {
  static std::atomic<int> made{0};
  return 1 + made++ % (kStreams - 1);
}

[[gnu::noinline]] inline void cudaLaunchKernel(std::function<void()> kernel, int stream) {
  raise_if_faulted();
  streams[stream].push(std::move(kernel));
}

[[gnu::noinline]] inline void cudaStreamSynchronize(int stream) {
  while (!streams[stream].idle() && !faulted) nap();
  raise_if_faulted();
}

[[gnu::noinline]] inline void cudaEventSynchronize(const Mark& mark) {
  while (!mark.reached && !faulted) nap();
  raise_if_faulted();
}

}  // namespace emulated
