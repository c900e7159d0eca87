#include <remat/distributed/launcher.h>

#include <algorithm>
#include <cstdlib>

namespace remat::internal {
namespace {

bool is_in_environment(const char* name) { return std::getenv(name) != nullptr; }

Launcher launcher_of_environment() {
  Launcher found;
  // Open MPI, PMIx, MPICH and Intel MPI by a descriptor or a port, MVAPICH, and Cray's PALS.
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_PORT", "MV2_COMM_WORLD_SIZE", "PALS_RANKID"})
    found.offers_mpi = found.offers_mpi || is_in_environment(name);

  const auto count_by = [&](const char* name, long more = 0) {
    const char* text = std::getenv(name);
    if (text == nullptr) return false;
    const long processes = std::min(std::strtol(text, nullptr, 10), 1L << 30) + more;
    if (processes > found.processes) found = {found.offers_mpi, processes, name};
    return true;
  };
  // An mpirun's own count stands, since srun may have started that mpirun, or its daemons.
  if (!count_by("OMPI_COMM_WORLD_SIZE") && !count_by("MV2_COMM_WORLD_SIZE") && !count_by("PMI_SIZE")) {
    for (const char* size : {"SLURM_STEP_NUM_TASKS", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"}) count_by(size);
    for (const char* rank : {"PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID"}) count_by(rank, 1);
  }
  // torchrun and its like. Clusters set WORLD_SIZE alone for a machine's every process.
  if (is_in_environment("LOCAL_RANK")) count_by("WORLD_SIZE");
  return found;
}

}  // namespace

const Launcher& launcher() {
  static const Launcher found = launcher_of_environment();
  return found;
}

}  // namespace remat::internal
