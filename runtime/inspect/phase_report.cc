#include <remat/runtime/inspect/phase_report.h>

#include <remat/base/bytes.h>

#include <absl/strings/str_format.h>

#include <ostream>

namespace remat {
namespace {

std::string describe_change(const MemoryChange& change) {
  const int64_t difference = change.difference_bytes();
  return absl::StrFormat("%s to %s (%s%s), peak %s", format_bytes(change.before_bytes),
                         format_bytes(change.after_bytes), difference < 0 ? "-" : "+",
                         format_bytes(static_cast<size_t>(std::abs(difference))), format_bytes(change.peak_bytes));
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const PhaseReport& report) {
  return out << absl::StrFormat("%s: %.2f s; device %s; host %s\n", report.name, report.seconds,
                                describe_change(report.device), describe_change(report.host));
}

}  // namespace remat
