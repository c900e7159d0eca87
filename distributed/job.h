// A job is the processes that mpirun or srun starts together, and each of them is a rank. A program that is started
// alone is a job of one rank, and needs no MPI.
#pragma once

#include <remat/device/device.h>

#include <chrono>
#include <functional>

namespace remat::distributed {

// Joins the job, and returns body() once all ranks have ended theirs. Call it once, from main(), around all that uses
// this namespace. If `body` throws on any rank, the whole job ends, with one message that names that rank and the
// cause. It also ends if a rank keeps another waiting for `timeout`. In a program that was started alone, the exception
// just passes through. It throws before `body` if MPI cannot join all the processes that a launcher has started.
int run(const std::function<int()>& body, std::chrono::seconds timeout = std::chrono::minutes(30));

// Whether a launcher, such as mpirun or srun, started the program.
bool is_launched();
int rank();
int world_size();
// Among the ranks on this machine.
int local_rank();

// For a GPU, the same device on this rank's own card. If a machine has more ranks than cards, some share one.
Device local_device(Device device);

}  // namespace remat::distributed
