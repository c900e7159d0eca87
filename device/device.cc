#include <remat/device/device.h>

#include <remat/base/check.h>

#include <charconv>
#include <ostream>

namespace remat {
namespace {

[[noreturn]] void reject(std::string_view text) {
  internal::fail("cannot read \"", text,
                 "\" as a device; accepted forms: cpu, cuda, cpu+remat, cuda+remat, each with an optional :index, "
                 "as in cuda+remat:0");
}

}  // namespace

Device::Device(DeviceType type, int index, bool remat) : type_(type), remat_(remat), index_(index) {
  internal::require(index >= 0, "a device index cannot be negative, got ", index);
}

Device::Device(std::string_view text) {
  constexpr std::string_view kRematSuffix = "+remat";
  const size_t colon = text.find(':');
  std::string_view name = text.substr(0, colon);
  if (colon != std::string_view::npos) {
    const std::string_view digits = text.substr(colon + 1);
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), index_);
    if (error != std::errc{} || end != digits.data() + digits.size() || digits.front() == '-') reject(text);
  }
  remat_ = name.ends_with(kRematSuffix);
  if (remat_) name.remove_suffix(kRematSuffix.size());
  if (name != "cpu" && name != "cuda") reject(text);
  type_ = name == "cpu" ? kCPU : kCUDA;
}

std::string Device::str() const {
  std::string text = is_cpu() ? "cpu" : "cuda";
  if (remat_) text += "+remat";
  if (index_ != 0) text.append(":").append(std::to_string(index_));
  return text;
}

std::ostream& operator<<(std::ostream& out, const Device& device) { return out << device.str(); }

}  // namespace remat
