// Writes the HTML report of a trace at a budget.
#include <remat/cli.h>
#include <remat/traces.h>

#include <iostream>

ABSL_FLAG(std::string, budget, "",
          "bytes, as in 2GiB or 512M, or a share of the peak with nothing evicted, as in 40% (default: none)");
ABSL_FLAG(std::string, policy, "auto", "auto, dtr, lru or size");
ABSL_FLAG(std::string, output, "report.html", "the page to write");
ABSL_FLAG(std::string, timeline, "", "also write a timeline for Perfetto to this JSON file");
ABSL_FLAG(std::string, profile, "", "also write the tables to this JSON file");

namespace {

using absl::GetFlag;
using namespace remat::cli;

int report(const std::vector<std::string>& arguments) {
  const std::string output = GetFlag(FLAGS_output);
  require(!output.empty(), "--output needs a file name");
  const NamedPaths outputs{
      {"--output", output}, {"--timeline", GetFlag(FLAGS_timeline)}, {"--profile", GetFlag(FLAGS_profile)}};
  require_apart(outputs, {"the trace", arguments[0]});
  require_writable(outputs);
  const remat::TraceFile trace(arguments[0]);
  const remat::Forecast forecast = trace.forecast(GetFlag(FLAGS_policy));
  std::optional<size_t> budget;
  if (!GetFlag(FLAGS_budget).empty()) budget = budget_of(GetFlag(FLAGS_budget), [&] { return forecast.peak_bytes(); });
  remat::Profile profile;
  try {
    profile = forecast.profile(budget);
  } catch (const remat::OutOfMemory& error) {
    throw DoesNotFit(concat("out of memory: ", error.what(), ". The smallest budget that works is ",
                            forecast.smallest_budget(), " bytes."));
  }
  remat::save_report(profile, output, trace.workload().empty() ? arguments[0] : trace.workload());
  if (!GetFlag(FLAGS_timeline).empty()) remat::save_timeline(profile, GetFlag(FLAGS_timeline));
  if (!GetFlag(FLAGS_profile).empty()) write_file(GetFlag(FLAGS_profile), profile.to_json());
  std::cout << "Wrote " << output << '\n';
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return run_program(argc, argv,
                     {"remat-report TRACE [flags]: writes a page that shows where a step's memory goes.", __FILE__, 1},
                     report);
}
