// Data parallelism over MPI and NCCL. It links with remat::distributed.
#pragma once

#include <remat/distributed/checkpoint.h>
#include <remat/distributed/collectives.h>
#include <remat/distributed/data_parallel.h>
#include <remat/distributed/job.h>
#include <remat/distributed/sharded_state.h>
