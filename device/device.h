#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>

namespace remat {

enum class DeviceType : uint8_t { kCPU, kCUDA };
inline constexpr DeviceType kCPU = DeviceType::kCPU;
inline constexpr DeviceType kCUDA = DeviceType::kCUDA;

// "cpu", "cuda", "cpu+remat" or "cuda+remat", with an optional ":index". No index means 0.
class Device {
 public:
  Device() = default;
  Device(DeviceType type, int index = 0, bool remat = false);
  Device(std::string_view text);
  Device(const std::string& text) : Device(std::string_view(text)) {}
  Device(const char* text) : Device(std::string_view(text == nullptr ? "" : text)) {}

  DeviceType type() const { return type_; }
  int index() const { return index_; }
  bool is_cpu() const { return type_ == kCPU; }
  bool is_cuda() const { return type_ == kCUDA; }
  bool is_remat() const { return remat_; }
  // The index appears only when it is not 0.
  std::string str() const;

  friend auto operator<=>(const Device&, const Device&) = default;  // NOLINT(modernize-use-nullptr)

 private:
  DeviceType type_ = kCPU;
  bool remat_ = false;
  int index_ = 0;
};

std::ostream& operator<<(std::ostream& out, const Device& device);

namespace cuda {

// 0 without a GPU, a driver, or CUDA support in this build.
int device_count();
inline bool is_available() { return device_count() > 0; }
// Whether that GPU has bfloat16 products and convolutions, as those from Ampere on do. False if there is no such GPU.
bool is_bf16_supported(int index = 0);

}  // namespace cuda
}  // namespace remat

template <>
struct std::hash<remat::Device> {
  size_t operator()(const remat::Device& device) const noexcept {
    return static_cast<size_t>(device.index()) * 4 + (device.is_cuda() ? 2 : 0) + (device.is_remat() ? 1 : 0);
  }
};
