#include <remat/loaders/worker_pool.h>

#include <sched.h>
#include <unistd.h>

#include <tuple>

namespace remat::internal {

// Slurm and taskset often allow far fewer than the machine has.
size_t WorkerPool::usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                             : std::thread::hardware_concurrency();
}

WorkerPool::~WorkerPool() {
  for (std::jthread& thread : threads_) thread.request_stop();  // all at once, before the first is joined
}

void WorkerPool::add(std::function<void()> task) {
  if (threads_.size() < most_threads_) threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  has_tasks_.notify_one();
}

void WorkerPool::work(const std::stop_token& stop) {
  // The threads that run or launch kernels must not queue behind these. On Linux it holds for this thread alone.
  constexpr int kNiceness = 10;
  std::ignore = nice(kNiceness);
  while (true) {
    std::unique_lock lock(mutex_);
    has_tasks_.wait(lock, stop, [&] { return !tasks_.empty(); });
    if (stop.stop_requested()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace remat::internal
