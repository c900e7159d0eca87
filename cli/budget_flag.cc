#include <remat/cli/budget_flag.h>

#include <remat/allocator/arena.h>
#include <remat/base/bytes.h>
#include <remat/base/check.h>
#include <remat/runtime/trace/forecast.h>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

namespace remat::cli {
namespace {

using internal::kAlignment;
using internal::require;

std::optional<double> bare_number(const std::string& text) {
  double number = 0;
  return absl::SimpleAtod(text, &number) ? std::optional(number) : std::nullopt;
}

}  // namespace

size_t budget_of(const std::string& text, const std::function<size_t()>& peak_bytes) {
  const std::string trimmed(absl::StripAsciiWhitespace(text));
  const double bytes = bare_number(trimmed).value_or(-1);
  require(bytes != 0, "--budget 0 holds nothing; leave the flag out for no budget");
  if (bytes > 0 && bytes < kAlignment)
    internal::fail("--budget ", trimmed, " counts bytes, too few for any tensor", unit_question(trimmed));
  require(peak_bytes || !trimmed.ends_with('%'), "--budget takes a size here, as in 2GiB, not a share");
  return parse_budget(trimmed, peak_bytes);
}

size_t host_budget_of(const std::string& text) {
  require(unit_question(text).empty(), "--host-budget ", text, " counts bytes", unit_question(text));
  return text.empty() ? 0 : parse_bytes(text);
}

std::string unit_question(const std::string& text) {
  constexpr double kLargestInDoubt = 1 << 18;  // as MiB, more than a GPU has
  const double number = bare_number(text).value_or(0);
  if (!(number > 0 && number < kLargestInDoubt)) return "";
  return internal::concat("; did you mean ", number, number < kAlignment ? "GiB?" : "MiB?");
}

}  // namespace remat::cli
