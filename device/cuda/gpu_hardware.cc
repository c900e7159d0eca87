#include <remat/device/cuda/status.h>
#include <remat/device/hardware.h>

#include <absl/cleanup/cleanup.h>
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <vector>

namespace remat::internal {
namespace {

// The little of NVML that is needed. It comes with the driver, and not every toolkit has its header.
class Nvml {
 public:
  // False if anything is missing or fails.
  bool describe(const char* bus_id, bool has_context, Hardware& gpu) const {
    struct {
      uint64_t total, free, used;
    } memory{};
    void* device = nullptr;
    if (!is_ready_ || !call("nvmlDeviceGetHandleByPciBusId_v2", bus_id, &device) ||
        !call("nvmlDeviceGetMemoryInfo", device, &memory)) {
      return false;
    }
    gpu.total_bytes = memory.total;
    gpu.free_bytes = memory.free;
    gpu.process_bytes = own_bytes(device, has_context);
    return true;
  }

 private:
  struct Process {
    unsigned pid;
    uint64_t bytes;  // all ones if unknown
    unsigned gpu_instance, compute_instance;
  };

  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    void* function = library_ == nullptr ? nullptr : dlsym(library_, name);
    return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  std::optional<uint64_t> own_bytes(void* device, bool has_context) const {
    std::vector<Process> processes(1024);
    auto count = static_cast<unsigned>(processes.size());
    if (!call("nvmlDeviceGetComputeRunningProcesses_v3", device, &count, processes.data())) return std::nullopt;
    processes.resize(count);
    for (const Process& process : processes) {
      // In a container the driver has other ids, but a process that is alone on the card must be this one.
      const bool is_own = process.pid == static_cast<unsigned>(getpid()) || (has_context && count == 1);
      if (is_own && process.bytes != UINT64_MAX) return process.bytes;
    }
    return has_context ? std::nullopt : std::optional<uint64_t>(0);
  }

  void* library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  bool is_ready_ = call("nvmlInit_v2");
};

}  // namespace

Hardware describe_gpu(int index, bool has_context) {
  static const Nvml nvml;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  std::array<char, 32> bus_id{};
  check(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), index), "cudaDeviceGetPCIBusId");
  Hardware gpu{properties.name, 0, 0, std::nullopt};
  if (nvml.describe(bus_id.data(), has_context, gpu)) return gpu;

  int previous = 0;
  check(cudaGetDevice(&previous), "cudaGetDevice");
  const absl::Cleanup restore = [&] { cudaSetDevice(previous); };
  check(cudaSetDevice(index), "cudaSetDevice");
  check(cudaMemGetInfo(&gpu.free_bytes, &gpu.total_bytes), "cudaMemGetInfo");
  return gpu;
}

}  // namespace remat::internal
