#include <remat/distributed/rank_watch.h>

namespace remat::internal {
namespace {

constexpr std::chrono::milliseconds kTick(200);

}  // namespace

RankWatch::RankWatch(MPI_Comm ranks, int tag, const Membership& members, std::chrono::seconds timeout)
    : ranks_(ranks),
      tag_(tag),
      next_((members.rank + 1) % members.ranks),
      previous_((members.rank + members.ranks - 1) % members.ranks),
      timeout_(timeout) {}

void RankWatch::announce_end() {
  has_ended_ = true;
  end_is_known_.wait(false);
}

void RankWatch::tell_next(bool is_due) {
  int was_taken = 0;
  check_mpi(MPI_Test(&telling_, &was_taken, MPI_STATUS_IGNORE));
  if (was_taken == 0) return;
  if (told_.has_ended != 0) {
    end_is_known_ = true;
    end_is_known_.notify_one();
  } else if (const bool has_ended = has_ended_; has_ended || is_due) {
    told_ = {collectives_, has_ended ? 1U : 0U};
    check_mpi(MPI_Issend(&told_, 2, MPI_UINT64_T, next_, tag_, ranks_, &telling_));
  }
}

void RankWatch::hear_previous() {
  int has_come = 0;
  check_mpi(MPI_Iprobe(previous_, tag_, ranks_, &has_come, MPI_STATUS_IGNORE));
  if (has_come == 0) return;
  const uint64_t before = heard_.collectives;
  check_mpi(MPI_Recv(&heard_, 2, MPI_UINT64_T, previous_, tag_, ranks_, MPI_STATUS_IGNORE));
  if (heard_.collectives > before || heard_.collectives >= collectives_) waited_ = {};
}

std::optional<std::string> RankWatch::look() {
  const bool is_due = Clock::now() - ticked_at_ >= kTick;
  if (is_due) {
    ticked_at_ = Clock::now();
    waited_ += kTick;  // not the clock's time, which also passes while the whole job is suspended
  }
  tell_next(is_due);
  hear_previous();
  if (heard_.has_ended != 0) {
    if (collectives_ <= heard_.collectives) return std::nullopt;
    return concat("it waits for rank ", previous_, ", which has ended. All ranks must make the same collective calls ",
                  "and backward passes; one with no batch left calls reduce_gradients()");
  }
  if (std::chrono::floor<std::chrono::seconds>(waited_) < timeout_) return std::nullopt;
  return concat("it has waited ", timeout_.count(), " s for rank ", previous_, ", which hangs or cannot be reached. ",
                "If that rank only needs longer, give distributed::run() a longer timeout");
}

}  // namespace remat::internal
