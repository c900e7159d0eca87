// What the training programs learn from dry runs of their own task.
#pragma once

#include "training/options.h"

namespace examples {

// Works out `--batch max`, into the options, and the budget in bytes, if there is one.
std::optional<size_t> settle_batch_and_budget(Options& options, const MakeTask& make_task);

void report_dry_run(const Options& options, std::optional<size_t> budget, const MakeTask& make_task);

}  // namespace examples
