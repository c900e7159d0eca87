#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace remat::internal {

// Threads of low priority that start tasks in the order of their arrival: at most one for each core that the process
// may use. Destroying the pool waits for the tasks that have started, and drops the others.
class WorkerPool {
 public:
  ~WorkerPool();

  // One thread at a time may add. A task must not throw.
  void add(std::function<void()> task);

 private:
  void work(const std::stop_token& stop);
  static size_t usable_cores();

  size_t most_threads_ = usable_cores();
  std::mutex mutex_;
  std::condition_variable_any has_tasks_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::jthread> threads_;  // last, since they use the rest
};

}  // namespace remat::internal
