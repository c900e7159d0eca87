#include <remat/runtime/tensor/device_info.h>

#include <remat/base/bytes.h>
#include <remat/device/hardware.h>
#include <remat/runtime/tensor/context.h>

#include <ostream>

namespace remat {
namespace {

DeviceInfo info_of(Device device) {
  using namespace internal;
  uint64_t reserved = 0;
  bool has_context = false;
  for (const std::shared_ptr<Context>& context : Context::all()) {
    if (Device(context->device().type(), context->device().index()) != device) continue;
    const std::lock_guard lock(context->mutex());
    reserved += context->backend().committed_bytes();
    has_context = true;
  }
  Hardware hardware = device.is_cpu() ? describe_host() : Hardware{};
  if constexpr (kWithCuda) {
    if (device.is_cuda()) hardware = describe_gpu(device.index(), has_context);
  }
  std::optional<uint64_t> outside = hardware.process_bytes;
  if (outside) *outside -= std::min(*outside, reserved);
  return {device, hardware.name, hardware.total_bytes, hardware.free_bytes, reserved, outside};
}

}  // namespace

std::vector<DeviceInfo> device_info() {
  std::vector<DeviceInfo> all{info_of(kCPU)};
  for (int index = 0; index < cuda::device_count(); ++index) all.push_back(info_of({kCUDA, index}));
  return all;
}

std::ostream& operator<<(std::ostream& out, const DeviceInfo& info) {
  out << info.device << " (" << info.name << "): " << format_bytes(info.free_bytes) << " free of "
      << format_bytes(info.total_bytes) << "; this process holds " << format_bytes(info.reserved_bytes)
      << " for tensors";
  if (info.outside_budget_bytes) out << " and " << format_bytes(*info.outside_budget_bytes) << " outside the budget";
  return out << '\n';
}

}  // namespace remat
