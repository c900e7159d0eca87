#include <remat/distributed/job.h>

#include <remat/base/check.h>
#include <remat/distributed/transport.h>
#include <remat/ops/convolution/tuning_file.h>
#include <remat/ops/kernel/cpu_threads.h>

#include <sched.h>

#include <algorithm>
#include <iostream>
#include <thread>

namespace remat::distributed {
namespace {

using namespace internal;

std::optional<Membership> joined_job;

bool can_reach_launcher() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  return is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK");
}

int tasks_of_srun() {
  const char* count = std::getenv("SLURM_STEP_NUM_TASKS");
  return count == nullptr ? 1 : static_cast<int>(std::strtol(count, nullptr, 10));
}

// Otherwise every process would take itself for the only one, and all would write the same files.
Membership membership() {
  require(joined_job || !is_launched(),
          "under mpirun or srun, remat::distributed works only within distributed::run()");
  return joined_job.value_or(Membership());
}

// OpenMP's threads spin while they wait, so more of them than cores is very slow.
void share_the_cores(const Membership& job) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || std::getenv("OMP_NUM_THREADS") != nullptr) return;
  const int share = std::max(static_cast<int>(std::thread::hardware_concurrency()) / job.local_ranks, 1);
  limit_cpu_threads(share);
  if (job.rank == 0 && CPU_COUNT(&allowed) <= 2 && share >= 4) {
    std::cerr << "remat: warning: each rank is bound to one core, where it could have " << share
              << " threads for loading data, planning and kernels on the CPU; give mpirun --bind-to none\n";
  }
}

}  // namespace

bool is_launched() {
  static const bool launched = can_reach_launcher() || tasks_of_srun() > 1;
  return launched;
}

int run(const std::function<int()>& body, std::chrono::seconds timeout) {
  require(timeout.count() > 0, "distributed::run: the timeout must be at least 1 s, got ", timeout.count());
  if (!is_launched()) return body();
  require(can_reach_launcher(), "srun started ", tasks_of_srun(), " tasks with no way for MPI to join them; give it ",
          "--mpi=pmix, or unset SLURM_STEP_NUM_TASKS for tasks that are to run apart");
  if constexpr (kWithMpi) {
    const Membership job = joined_job.emplace(join_mpi_job(timeout));
    try {
      share_the_cores(job);
      set_tuning_arbiter(first_proposal);
      const int status = body();
      set_tuning_arbiter(nullptr);
      leave_mpi_job();
      joined_job.reset();
      return status;
    } catch (const std::bad_alloc&) {
      end_mpi_job("the host is out of memory", false);
    } catch (const std::exception& error) {
      end_mpi_job(error.what(), dynamic_cast<const LostContact*>(&error) != nullptr);
    } catch (...) {
      end_mpi_job("it threw something that is no std::exception", false);
    }
  }
  fail("mpirun or srun started this program, but it was built without MPI; install libopenmpi-dev, and build again");
}

int rank() { return membership().rank; }
int world_size() { return membership().ranks; }
int local_rank() { return membership().local_rank; }

Device local_device(Device device) {
  if (!device.is_cuda()) return device;
  return {kCUDA, local_rank() == 0 ? 0 : local_rank() % std::max(cuda::device_count(), 1), device.is_remat()};
}

}  // namespace remat::distributed
