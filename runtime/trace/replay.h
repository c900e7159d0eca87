#pragma once

#include <remat/runtime/account/labels.h>
#include <remat/runtime/trace/trace.h>
#include <remat/runtime/trace/trace_file.h>

namespace remat::internal {

// For observing the last step. It must call `play` once.
using AroundLastStep = std::function<void(Engine& engine, const Labels& labels, const std::function<void()>& play)>;

// As TraceFile::replay().
ReplayResult replay(const Trace& trace, const ReplayOptions& options, const AroundLastStep& around_last_step = {});

// With nothing evicted.
size_t unconstrained_peak(const Trace& trace);

}  // namespace remat::internal
