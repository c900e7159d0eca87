#include <remat/runtime/trace/trace_file.h>

#include <remat/runtime/trace/sweep.h>

namespace remat {

TraceFile::TraceFile(const std::string& path) : trace_(std::make_shared<internal::Trace>(internal::read_trace(path))) {}

const std::string& TraceFile::workload() const { return trace_->workload; }

size_t TraceFile::peak_bytes() const { return internal::unconstrained_peak(*trace_); }

ReplayResult TraceFile::replay(const ReplayOptions& options) const { return internal::replay(*trace_, options); }

void TraceFile::print_sweep(std::ostream& out, const ReplayOptions& options, int percent_step) const {
  const size_t peak = peak_bytes();
  internal::sweep_budgets(*trace_, options, peak, percent_step, &out);
  internal::print_smallest_budget(out, internal::smallest_budget(*trace_, options, peak), peak);
}

}  // namespace remat
