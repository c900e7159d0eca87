#include <remat/ops/fusion/compiler.h>

#include <remat/base/check.h>
#include <remat/ops/fusion/kernel_store.h>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace remat::internal {
namespace {

void check_nvrtc(nvrtcResult status, const std::string& log = "") {
  require(status == NVRTC_SUCCESS, "NVRTC cannot compile a fused kernel: ", nvrtcGetErrorString(status),
          ". set_fusion(device, false) does without it. ", log);
}

// The newest that it knows and that the card can run.
int architecture_for(int capability) {
  int count = 0;
  check_nvrtc(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> ascending(static_cast<size_t>(count));
  check_nvrtc(nvrtcGetSupportedArchs(ascending.data()));
  const auto above = std::ranges::upper_bound(ascending, capability);
  return above == ascending.begin() ? capability : *std::prev(above);
}

template <class GetSize, class Get>
std::string text_of(nvrtcProgram program, GetSize get_size, Get get) {
  size_t size = 0;
  check_nvrtc(get_size(program, &size));
  std::string text(size, '\0');
  check_nvrtc(get(program, text.data()));
  return text;
}

}  // namespace

std::string compile_kernel(const std::string& source, int capability) {
  // For a card that is newer than NVRTC, the driver finishes the work.
  const int architecture = architecture_for(capability);
  const bool is_final = architecture == capability;
  const std::string target = concat("--gpu-architecture=", is_final ? "sm_" : "compute_", architecture);
  const std::array options{target.c_str(), "--std=c++20", "--fmad=false"};
  int major = 0;
  int minor = 0;
  check_nvrtc(nvrtcVersion(&major, &minor));
  return stored_kernel(concat(major, '.', minor, ' ', absl::StrJoin(options, " "), '\n', source), [&] {
    nvrtcProgram program = nullptr;
    check_nvrtc(nvrtcCreateProgram(&program, source.c_str(), "fused.cu", 0, nullptr, nullptr));
    const absl::Cleanup destroy = [&] { nvrtcDestroyProgram(&program); };
    const nvrtcResult status = nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
    const std::string log = text_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
    check_nvrtc(status, log.substr(0, log.find('\0')));
    return is_final ? text_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                    : text_of(program, nvrtcGetPTXSize, nvrtcGetPTX);
  });
}

}  // namespace remat::internal
