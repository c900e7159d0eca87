#include <remat/device/backend.h>

#include <remat/base/check.h>
#include <remat/device/card.h>

#include <utility>

namespace remat {

int cuda::device_count() {
  if constexpr (internal::kWithCuda) return internal::count_cuda_devices();
  return 0;
}

bool cuda::is_bf16_supported([[maybe_unused]] int index) {
  if constexpr (internal::kWithCuda) return index >= 0 && index < device_count() && internal::card_at(index).has_bf16();
  return false;
}

namespace internal {

void Backend::synchronize() {
  wait();
  raise_fault();
}

void Backend::raise_fault() {
  if (fault_report()->fault == Fault::kNone) return;
  const FaultReport report = std::exchange(*fault_report(), {});
  if (report.fault == Fault::kLabelOutOfRange) {
    fail("cross_entropy: the label ", report.value, " is out of range for ", report.limit, " classes");
  }
  if (report.fault == Fault::kIndexOutOfRange) {
    fail("embedding, index_select, gather or scatter: the index ", report.value, " is out of range for size ",
         report.limit);
  }
  if (report.fault == Fault::kBadWeights) {
    fail("multinomial: the weights in row ", report.value, " must be finite, not negative, and not all 0");
  }
  fail("a kernel wrote past the end of its block, at guard byte ", report.value);
}

std::unique_ptr<Backend> make_backend(Device device) {
  if (device.is_cpu()) {
    require(device.index() == 0, "there is no device ", device, ": the only CPU index is 0");
    return make_cpu_backend();
  }
  if constexpr (kWithCuda) return make_cuda_backend(device.index());
  fail("cannot use ", device, ": this build of remat has no CUDA support; rebuild with the CUDA toolkit and cuDNN, ",
       "or use cpu+remat");
}

}  // namespace internal
}  // namespace remat
