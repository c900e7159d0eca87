// A dry run is the usual code on another back end. While a thread is in one, each device has a stand-in: a context of
// its own on device/dry_backend.cc, which has addresses but no memory, and runs no kernel. This file decides which
// tensors go there.
//
// Plain "cpu" is the exception, since the user's data lies on it. It stays real beside its stand-in:
//
//     tensor({1, 2}) * 2           real        all that it reads has values
//     randn({4096, 4096})          stand-in    an op with no inputs, such as a weight's first values
//     tensor({1, 2}) * randn(2)    stand-in    something that it reads has no values
//
// A dry run leaves the program's own tensors as they were, and its stand-ins' tensors are of no use outside it.
#pragma once

#include <remat/runtime/tensor/executor.h>

#include <map>

namespace remat::internal {

class DryScope {
 public:
  DryScope();
  DryScope(const DryScope&) = delete;
  DryScope& operator=(const DryScope&) = delete;
  ~DryScope();

  // This thread's, or null.
  static DryScope* current();
  // Of this thread's, or 0.
  static uint64_t current_serial();

  std::shared_ptr<Context> stand_in_for(Device device);

 private:
  uint64_t serial_;
  std::map<Device, std::shared_ptr<Context>> contexts_;
};

// Where a new tensor goes, if its values would come from `source`, or with none, from an op that has no inputs.
std::shared_ptr<Context> context_for_new(Device device, const Storage* source = nullptr);
// Checks the operands of an op, which are on one device, and returns the one in whose context it runs.
const Storage& admit_operands(const char* op, const Storage& first, TensorList inputs, TensorList written);
// Call before `target` gets its values from `source`. If there are none, the target moves to a stand-in.
void follow_source(Storage& target, const Storage& source);

}  // namespace remat::internal
