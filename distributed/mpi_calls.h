#pragma once

#include <remat/base/check.h>
#include <remat/distributed/transport.h>

#include <mpi.h>

namespace remat::internal {

// The job's ranks, apart from any messages of the program's own.
MPI_Comm collectives_communicator();

inline void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw LostContact(concat("MPI failed: ", text.c_str()));
}

}  // namespace remat::internal
