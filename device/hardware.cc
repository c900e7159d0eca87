#include <remat/device/hardware.h>

#include <cstdlib>
#include <fstream>

namespace remat::internal {
namespace {

// The text after "key:", or none.
std::string proc_field(const char* path, std::string_view key) {
  std::ifstream in(path);
  for (std::string line; std::getline(in, line);) {
    if (!line.starts_with(key)) continue;
    return line.substr(std::min(line.find_first_not_of(" \t:", key.size()), line.size()));
  }
  return "";
}

uint64_t proc_bytes(const char* path, std::string_view key) {
  return std::strtoull(proc_field(path, key).c_str(), nullptr, 10) * 1024;
}

}  // namespace

ProcessMemory process_memory() {
  return {proc_bytes("/proc/self/status", "VmRSS"), proc_bytes("/proc/self/status", "VmHWM")};
}

Hardware describe_host() {
  const std::string name = proc_field("/proc/cpuinfo", "model name");
  return {name.empty() ? "CPU" : name, proc_bytes("/proc/meminfo", "MemTotal"),
          proc_bytes("/proc/meminfo", "MemAvailable"), process_memory().resident_bytes};
}

}  // namespace remat::internal
