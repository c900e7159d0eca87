#include <remat/device/cuda/driver.h>

#include <remat/base/check.h>
#include <remat/device/card.h>
#include <remat/device/cuda/status.h>

#include <map>
#include <mutex>

namespace remat::internal {
namespace {

Card ask_for_card(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  // The runtime has no name for this attribute.
  CUdevice device = 0;
  check_driver(driver_function<decltype(cuDeviceGet)>("cuDeviceGet")(&device, index), "cuDeviceGet");
  const auto get_attribute = driver_function<decltype(cuDeviceGetAttribute)>("cuDeviceGetAttribute");
  int has_virtual_memory = 0;
  check_driver(get_attribute(&has_virtual_memory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device),
               "cuDeviceGetAttribute");
  return {properties.name, properties.major, properties.minor, has_virtual_memory != 0};
}

}  // namespace

void* find_driver_function(const char* name) {
  constexpr unsigned kApiVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault), name);
  require(address != nullptr, "CUDA: the driver has no ", name);
  return address;
}

void check_driver(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver_function<decltype(cuGetErrorString)>("cuGetErrorString")(status, &reason);
  fail("CUDA: ", call, " failed: ", reason == nullptr ? "unknown error" : reason);
}

Card& card_at(int index) {
  static std::mutex mutex;
  static auto* const cards = new std::map<int, Card>;  // never destroyed, like the contexts
  const std::lock_guard lock(mutex);
  if (!cards->contains(index)) cards->emplace(index, ask_for_card(index));
  return cards->at(index);
}

}  // namespace remat::internal
