#pragma once

#include <remat/runtime/inspect/profiler.h>
#include <remat/runtime/tensor/context.h>
#include <remat/runtime/trace/trace_recorder.h>

namespace remat::internal {

// What is being recorded on one device. These observe its engine, and the context knows nothing of them.
struct Recordings {
  std::shared_ptr<Context> context;
  std::unique_ptr<TraceRecorder> trace{};
  std::unique_ptr<Profiler> profiler{};
  std::unique_ptr<TraceRecorder> profiled_trace{};  // for the profile's forecast
};

// Calls `action` with the device locked.
void with_recordings(Device device, absl::FunctionRef<void(Recordings&)> action);
// On any device. It takes no lock.
bool any_profile_is_running();

// Waits for the device, so that each op's cost is its latest.
TraceRecorder::CostOf settled_costs(Context& context);
// Nothing if no op ran. The context is locked.
std::optional<Forecast> forecast_of(const TraceRecorder& recorder, Context& context);

}  // namespace remat::internal
