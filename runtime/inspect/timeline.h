#pragma once

#include <remat/runtime/account/origin.h>

#include <string>
#include <vector>

namespace remat::internal {

// What lay where and when, for the pictures. Its clock is the sum of the costs of the ops, moves and stalls so far, so
// it leaves out any other time for which the device was idle.
struct Timeline {
  static constexpr size_t kMostEntries = 250'000;

  // A tensor, from getting a block to losing it.
  struct Tenancy {
    uint32_t module_row = 0;
    uint32_t op_row = 0;
    uint32_t shape = 0;
    MemoryKind kind = MemoryKind::kActivations;
    size_t bytes = 0;
  };
  // The part of a tenancy at one address.
  struct Stay {
    uint32_t tenancy;
    bool ends_in_eviction;
    size_t offset;
    uint64_t begin_ns;
    uint64_t end_ns;
  };
  struct Run {
    uint32_t module_row;
    uint32_t op_row;
    bool is_recomputation;
    uint64_t begin_ns;
    uint64_t end_ns;
  };
  struct Span {
    uint64_t begin_ns;
    uint64_t end_ns;
  };
  struct HostLevel {
    uint64_t from_ns;
    size_t bytes;
  };

  std::vector<Tenancy> tenancies;
  std::vector<Stay> stays;
  std::vector<Run> runs;
  std::vector<Span> sends, fetches, stalls;
  std::vector<HostLevel> host_levels;  // empty with no host budget
  std::vector<std::string> shapes;
  uint64_t end_ns = 0;
  bool is_cut = false;  // it reached its limit before the profile ended
};

}  // namespace remat::internal
