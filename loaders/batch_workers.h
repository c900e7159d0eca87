// Reads the samples of batches on a standing pool of threads. Each sample is one task, so all the threads work on the
// earliest batch first. The thread that reads a batch's last sample makes its tensors.
#pragma once

#include <remat/loaders/batch.h>
#include <remat/loaders/sample.h>
#include <remat/loaders/worker_pool.h>

#include <future>

namespace remat::internal {

class BatchWorkers {
 public:
  // Gives a batch's sample by its place, or nothing to leave that place out.
  using Read = std::function<std::optional<data::Sample>(size_t place)>;

  struct Order {
    std::future<data::Batch> batch;
    std::shared_ptr<void> work;  // once this is dropped, no further sample is read
  };

  Order order(size_t count, Read read);
  // On the calling thread alone.
  static data::Batch read_now(size_t count, const Read& read);

 private:
  struct Work;

  static void read_one(Work& work, size_t place);

  WorkerPool pool_;
};

}  // namespace remat::internal
