#pragma once

#include <remat/device/device.h>
#include <remat/runtime/trace/forecast.h>

namespace remat {

// Calls `make_step`, which builds a model and its optimizer on `device` and returns one training step, and runs that
// step twice. Tensors have shapes but no values meanwhile, so no kernel runs and no GPU is needed; a read gives zeros.
// The program's own tensors and the random generator stay as they were. `device` is cuda+remat or cpu+remat.
Forecast dry_run(Device device, const std::function<std::function<void()>()>& make_step);
// Whether this thread is in one.
bool is_dry_run();

}  // namespace remat
