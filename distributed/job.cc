#include <remat/distributed/job.h>

#include <remat/base/check.h>
#include <remat/distributed/launcher.h>
#include <remat/distributed/transport.h>
#include <remat/ops/convolution/tuning_file.h>
#include <remat/ops/kernel/cpu_threads.h>

#include <sched.h>

#include <algorithm>
#include <thread>

namespace remat::distributed {
namespace {

using namespace internal;

std::optional<Membership> joined_job;

// Each of the processes would train alone as rank 0, and all would write the same files.
[[noreturn]] void refuse_launcher(const std::string& cause) {
  fail(launcher().variable, " says that this is one of at least ", launcher().processes, " processes, but ", cause,
       ". Start them with the mpirun of the MPI that the program was built with, or with srun --mpi=pmix. If they are "
       "to run apart, unset the launcher's variables");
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
    internal::warn(
        internal::concat("each rank is bound to one core, where it could have ", share,
                         " threads for loading data, planning and kernels on the CPU; give mpirun --bind-to none"));
  }
}

}  // namespace

bool is_launched() { return launcher().offers_mpi || launcher().processes > 1; }

int run(const std::function<int()>& body, std::chrono::seconds timeout) {
  require(timeout.count() > 0, "distributed::run: the timeout must be at least 1 s, got ", timeout.count());
  if (!is_launched()) return body();
  if (!launcher().offers_mpi) refuse_launcher("their launcher gives MPI no way to join them");
  if constexpr (kWithMpi) {
    const Membership job = join_mpi_job(timeout);
    // An MPI that does not know the launcher makes a job of each process, and reports no error.
    if (job.ranks < launcher().processes) {
      leave_mpi_job();
      refuse_launcher(concat(name_of_mpi(), " finds only ", job.ranks));
    }
    joined_job = job;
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
