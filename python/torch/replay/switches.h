// The settings outside a kernel's arguments that can change its bits. A recomputation may come on another thread, and
// long after the program has changed them.
#pragma once

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <cfenv>

namespace remat::internal {

// As they are now, as far as they concern that device.
struct Switches {
  static constexpr size_t kMostSettings = 32;

  explicit Switches(c10::DeviceType device_type);

  c10::DeviceType device;
  c10::impl::LocalDispatchKeySet keys;
  femode_t floating_point{};  // the processor's, which torch.set_flush_denormal changes
  std::array<at::Float32Precision, 3> precisions{};
  std::array<int32_t, kMostSettings> settings{};  // by the tables in switches.cc
};

// Puts recorded switches in force for as long as it exists.
class SwitchesScope {
 public:
  explicit SwitchesScope(const Switches& recorded);
  SwitchesScope(const SwitchesScope&) = delete;
  SwitchesScope& operator=(const SwitchesScope&) = delete;
  ~SwitchesScope();

 private:
  const Switches& recorded_;
  Switches before_;
  // What the program set for all libraries, for the device's library, and for each kind of op. Each inherits from the
  // one before unless it is set, so what is in force cannot just be written back.
  std::optional<std::array<at::Float32Precision, 5>> own_precisions_;
  at::impl::TorchFunctionDisabledState torch_function_;
};

// OpenMP hangs in a forked child if it is asked for its parent's threads.
void leave_thread_count_alone();

}  // namespace remat::internal
