// Finds out when a job would otherwise wait for ever. The ranks form a ring, and several times a second each tells the
// next how many collectives it has begun. If any rank lags, then some rank is ahead of the one before it.
#pragma once

#include <remat/distributed/mpi_calls.h>

#include <atomic>
#include <chrono>
#include <optional>

namespace remat::internal {

class RankWatch {
 public:
  RankWatch(MPI_Comm ranks, int tag, const Membership& members, std::chrono::seconds timeout);

  // Any thread may call these two.
  void count_collective() { ++collectives_; }
  // Returns once the next rank knows of the end, so that no message is left over.
  void announce_end();

  // One thread calls it, again and again. It gives the reason why the job cannot go on.
  std::optional<std::string> look();

 private:
  using Clock = std::chrono::steady_clock;
  struct Progress {
    uint64_t collectives = 0;
    uint64_t has_ended = 0;
  };

  void tell_next(bool is_due);
  void hear_previous();

  MPI_Comm ranks_;
  int tag_;
  int next_;
  int previous_;
  std::chrono::seconds timeout_;
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<bool> has_ended_ = false;
  std::atomic<bool> end_is_known_ = false;

  Clock::time_point ticked_at_ = Clock::now();
  Progress told_;
  MPI_Request telling_ = MPI_REQUEST_NULL;
  Progress heard_;
  Clock::duration waited_{};  // since the previous rank last caught up or went on
};

}  // namespace remat::internal
