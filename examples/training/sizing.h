// What the training programs learn from dry runs of their own task.
#pragma once

#include "training/task.h"

namespace examples {

// One step of the task, on the "+remat" form of the run's device. It prints nothing.
remat::Forecast forecast_of(Run run, const MakeTask& make_task);

// The largest batch that fits the budget with a margin, or that the data has samples for.
int64_t largest_batch(const Run& run, size_t budget, const MakeTask& make_task);

}  // namespace examples
