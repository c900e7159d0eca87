// What the rest of this folder needs of MPI and NCCL. A function here exists only if the build has its library, so it
// is called under `if constexpr`.
#pragma once

#include <remat/base/error.h>
#include <remat/distributed/collectives.h>

#include <chrono>
#include <functional>
#include <span>

namespace remat::internal {

class Context;

inline constexpr bool kWithMpi = REMAT_WITH_MPI != 0;
inline constexpr bool kWithNccl = REMAT_WITH_NCCL != 0;

struct Membership {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;
  int local_ranks = 1;
};

// A library could not reach another rank. Most likely that one has died, and the launcher is about to say so.
struct LostContact : Error {
  using Error::Error;
};

// It works in place. For kAllGather, each rank has filled its own part of the elements.
struct Collective {
  enum class Kind : uint8_t { kAllReduce, kBroadcast, kAllGather };

  Kind kind;
  distributed::ReduceOp op = distributed::ReduceOp::SUM;
  int root = 0;
};

struct Elements {
  std::byte* data;
  size_t count;
  DType dtype;
};

// Makes all later work wait for a collective.
using Join = std::function<void()>;

// mpi_job.cc
Membership join_mpi_job(std::chrono::seconds timeout);
void leave_mpi_job();
// As in "Open MPI v4.1.4".
std::string name_of_mpi();
[[noreturn]] void end_mpi_job(const std::string& cause, bool has_lost_contact);
// The first text that any rank gave for this key. No other rank need ask, and any thread may.
std::string first_proposal(const std::string& key, const std::string& text);
// Call before each collective, on either library.
void count_collective();

// mpi_collectives.cc. AVG is not among their operations.
Join start_with_mpi(const Collective& collective, Elements elements);
void reduce_with_mpi(std::span<double> numbers, distributed::ReduceOp op);
// Both give the text of rank `from`. All ranks call the first; only rank 0 and that other one call the second.
std::string broadcast_with_mpi(std::string text, int from);
std::string hand_to_first_with_mpi(std::string text, int from);

// nccl_collectives.cc. The context is locked.
Join start_with_nccl(const Collective& collective, Elements elements, Context& context);
void close_nccl();

}  // namespace remat::internal
