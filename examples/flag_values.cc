#include "flag_values.h"

namespace examples {

std::string precision_of(const std::string& name, remat::Device device, const char* default_on_cpu) {
  if (name.empty() && !device.is_cuda()) return default_on_cpu;
  const bool is_imagined = device.index() >= remat::cuda::device_count();  // by a dry run, as a recent card
  if (name.empty()) return is_imagined || remat::cuda::is_bf16_supported(device.index()) ? "bf16" : "fp32";
  if (name == "bf16" || name == "bfloat16") return "bf16";
  if (name == "fp16" || name == "float16") return "fp16";
  if (name == "fp32" || name == "float32" || name == "f32") return "fp32";
  require(name == "tf32", "there is no dtype \"", name, "\"; choose bf16, fp16, fp32 or tf32");
  return name;
}

remat::DType dtype_of(const std::string& precision) {
  return precision == "bf16" ? remat::kBFloat16 : precision == "fp16" ? remat::kFloat16 : remat::kFloat32;
}

remat::AutocastGuard autocast_to(const std::string& precision) {
  return remat::AutocastGuard(dtype_of(precision), dtype_of(precision) != remat::kFloat32);
}

}  // namespace examples
