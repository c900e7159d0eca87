// What the environment says about the launcher that started this process.
#pragma once

#include <string>

namespace remat::internal {

struct Launcher {
  // It is of a kind that some MPI can join, though perhaps not the one that is linked.
  bool offers_mpi = false;
  // It has started at least this many processes, as the variable says.
  long processes = 1;
  std::string variable;
};

// As at the first call, since MPI sets such variables itself when it starts.
const Launcher& launcher();

}  // namespace remat::internal
