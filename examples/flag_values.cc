#include "flag_values.h"

#include <remat/allocator/arena.h>
#include <remat/device/check.h>
#include <remat/runtime/forecast.h>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

namespace examples {
namespace {

using remat::internal::kAlignment;
using remat::internal::require;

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
    remat::internal::fail("--budget ", trimmed, " counts bytes, too few for any tensor", unit_question(trimmed));
  require(peak_bytes || !trimmed.ends_with('%'), "--budget takes a size here, as in 2GiB, not a share");
  return remat::parse_budget(trimmed, peak_bytes);
}

std::string unit_question(const std::string& text) {
  constexpr double kLargestInDoubt = 1 << 18;  // as MiB, more than a GPU has
  const double number = bare_number(text).value_or(0);
  if (!(number > 0 && number < kLargestInDoubt)) return "";
  return remat::internal::concat("; did you mean ", number, number < kAlignment ? "GiB?" : "MiB?");
}

std::string precision_of(const std::string& name, remat::Device device, const char* default_on_cpu) {
  if (name.empty() && !device.is_cuda()) return default_on_cpu;
  const bool is_imagined = device.index() >= remat::cuda::device_count();  // by a dry run, as a recent card
  if (name.empty()) return is_imagined || remat::cuda::is_bf16_supported(device.index()) ? "bf16" : "fp32";
  if (name == "bf16" || name == "bfloat16") return "bf16";
  if (name == "fp32" || name == "float32" || name == "f32") return "fp32";
  require(name == "tf32", "there is no dtype \"", name, "\"; choose bf16, fp32 or tf32");
  return name;
}

}  // namespace examples
