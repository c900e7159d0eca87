// The settings outside a kernel's arguments that can change its bits. A recomputation may come on another thread, and
// long after the program has changed them.
#pragma once

#include <ATen/Context.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>

namespace remat::internal {

struct Switches {
  // As they are now, as far as they concern that device.
  explicit Switches(c10::DeviceType device_type);
  // Changes only those that differ.
  void apply() const;

  c10::DeviceType device;
  c10::impl::LocalDispatchKeySet keys;
  std::array<at::Float32Precision, 3> precisions{};
  c10::ScalarType default_dtype;
  c10::ScalarType autocast_dtype;
  bool grad_mode;
  bool inference_mode;
  bool is_deterministic;
  bool only_warns;

  // The CPU's.
  int threads = 0;
  bool uses_onednn = false;
  bool uses_nnpack = false;

  // A GPU's.
  bool uses_cudnn = false;
  bool cudnn_benchmarks = false;
  bool cudnn_is_deterministic = false;
  bool accumulates_in_half = false;
  at::CuBLASReductionOption half_reduction{};
  at::CuBLASReductionOption bfloat_reduction{};
  at::BlasBackend blas{};
  at::LinalgBackend linalg{};
};

// OpenMP hangs in a forked child if it is asked for its parent's threads.
void leave_thread_count_alone();

}  // namespace remat::internal
