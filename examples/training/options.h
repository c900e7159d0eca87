// The flags that the training programs share.
#pragma once

#include "training/run_files.h"
#include "training/task.h"

namespace examples {

// Where the account of one step goes. An empty path is left out.
struct ProfilePaths {
  std::string report, timeline, tables;

  bool any() const { return !(report + timeline + tables).empty(); }
  void save(const remat::Profile& profile, const std::string& title) const;
};

struct Options {
  Run run;
  std::string budget;
  bool largest_batch;
  bool dry_run;
  std::optional<int64_t> steps, epochs;
  std::optional<double> time_limit;
  double checkpoint_every;
  std::string save, checkpoint, stats, trace;
  ProfilePaths profile;
};

// Checks the flags, and applies those that are settings of the process.
Options apply_flags(const NameOwnFiles& name_own_files);
// For --help.
const char* source_file_of_flags();

}  // namespace examples
