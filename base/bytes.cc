#include <remat/base/bytes.h>

#include <remat/base/check.h>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

namespace remat {
namespace {

std::optional<double> unit_bytes(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  if (power == std::string_view::npos) return std::nullopt;
  const std::string suffix = unit.substr(1);
  if (suffix.empty() || suffix == "i" || suffix == "ib") return std::pow(1024.0, power + 1);
  if (suffix == "b") return std::pow(1000.0, power + 1);
  return std::nullopt;
}

}  // namespace

size_t parse_bytes(std::string_view text) {
  constexpr double kLargest = 1ULL << 53U;
  std::string lower = absl::AsciiStrToLower(std::string(text));
  absl::StripAsciiWhitespace(&lower);
  const size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  std::string unit_text = lower.substr(digits);
  absl::StripAsciiWhitespace(&unit_text);

  double number = 0;
  const auto [end, error] = std::from_chars(lower.data(), lower.data() + digits, number);
  const std::optional<double> unit = unit_bytes(unit_text);
  if (error != std::errc{} || end != lower.data() + digits || !unit || (*unit == 1 && number != std::floor(number))) {
    internal::fail("cannot read \"", text, "\" as a size; accepted forms: 2GiB, 2 GB, 1.5g, 512M, or plain bytes");
  }
  internal::require(number * *unit <= kLargest, "the size \"", text, "\" is too large; the limit is 8192TiB");
  return static_cast<size_t>(number * *unit);
}

std::string format_bytes(size_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double scaled = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; scaled >= 1024 && unit + 1 < kUnits.size(); ++unit) scaled /= 1024;
  return absl::StrFormat("%.2f %s", scaled, kUnits[unit]);
}

}  // namespace remat
