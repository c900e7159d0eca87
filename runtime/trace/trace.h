#pragma once

#include <remat/runtime/planning/step.h>

#include <string>

namespace remat::internal {

// A trace file as the engine's events: the constants' allocations, then each step in turn. A step ends by releasing
// all that it made.
struct Trace {
  struct StepRange {
    size_t begin;
    size_t last_stage;
    size_t end;
  };
  struct OpFacts {
    size_t index;  // among the file's ops
    size_t name;   // in op_names
  };

  Step events;
  size_t constant_count = 0;
  std::vector<StepRange> steps;
  std::vector<int64_t> ids;  // the file's, by value
  std::vector<OpFacts> ops;  // by event
  std::vector<std::string> op_names;
  std::string workload;
};

// A fault is an Error that names the file and the line. A line may be up to 4 MiB, a file up to 20 million lines, and
// a tensor up to 1 TiB.
Trace read_trace(const std::string& path);

}  // namespace remat::internal
