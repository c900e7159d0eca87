#pragma once

#include "common.h"

namespace examples {

// All that a training run reads and writes.
struct RunFiles {
  NamedPath save;
  NamedPath checkpoint;
  NamedPaths accounts;  // statistics, traces, reports and any other outputs
  NamedPath plan_cache;
  std::string weights;
  std::string data;
  NamedPaths other_inputs{};
};
// Lets a program correct what the shared flags say of its files.
using NameOwnFiles = std::function<void(RunFiles&)>;

// Throws if an output cannot be written, or would replace an input or another output. Only a file's own successor may
// replace it: --save may be a single file of --weights, and --checkpoint a checkpoint given as --weights.
void require_no_file_is_lost(const RunFiles& files);

}  // namespace examples
