// The threads of one lane. They wait for each other, so a job needs all of them at once, not a task queue.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/portable.hpp"

namespace ferry::cpu {

class Workers {
 public:
  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    started_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  // Runs `job(0)` on the caller's thread and `job(1)` to `job(count - 1)` on others, and waits for all.
  // Meanwhile it calls `idle` every 20 ms.
  void run(i32 count, const std::function<void(i32)>& job, void (*idle)()) {
    if (count == 1) return job(0);
    std::unique_lock lock(mutex_);
    while (std::ssize(threads_) < count - 1) {
      threads_.emplace_back(&Workers::serve, this, static_cast<i32>(threads_.size()) + 1, round_);
    }
    job_ = &job;
    count_ = count;
    running_ = count - 1;
    ++round_;
    lock.unlock();
    started_.notify_all();
    job(0);
    lock.lock();
    while (!finished_.wait_for(lock, std::chrono::milliseconds(20), [&] { return running_ == 0; })) {
      lock.unlock();
      idle();
      lock.lock();
    }
  }

 private:
  void serve(i32 index, u64 served) {
    std::unique_lock lock(mutex_);
    for (;;) {
      started_.wait(lock, [&] { return stopping_ || round_ != served; });
      if (stopping_) return;
      served = round_;
      if (index >= count_) continue;
      lock.unlock();
      (*job_)(index);
      lock.lock();
      if (--running_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  std::vector<std::thread> threads_;
  const std::function<void(i32)>* job_ = nullptr;
  u64 round_ = 0;
  i32 count_ = 0;
  i32 running_ = 0;
  bool stopping_ = false;
};

}  // namespace ferry::cpu
