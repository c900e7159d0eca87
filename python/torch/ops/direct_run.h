// The fast path for an op of a loop whose results get no lineage, while the program fits its budget.
//
// Such a loop, as in generation, is thousands of small ops that the host can barely launch in time. With nothing to
// record and nothing to evict, an op needs only its operands opened and its results adopted. Whatever is less simple
// goes the usual way, and so does a sample of all calls, from which the statistics take the op's time.
#pragma once

#include <remat/python/torch/ops/aten_kernel.h>

namespace remat::internal {

class DeviceArena;
class OpRecord;

// One for each op.
class DirectRun {
 public:
  // If it returns true, the results have taken the arguments' place on the stack. With no lock.
  bool try_to_run(const Onward& onward, const OpTraits& traits, torch::jit::Stack& stack);
  // The op has gone the usual way. It needs the op lock.
  void note_usual_run(DeviceArena& arena, const std::shared_ptr<OpRecord>& record);

 private:
  bool run_with_op_lock(const Onward& onward, const OpTraits& traits, torch::jit::Stack& stack);

  // As of the latest sample.
  std::atomic<DeviceArena*> arena_ = nullptr;
  std::shared_ptr<OpRecord> record_;
  int calls_until_sample_ = 0;
};

}  // namespace remat::internal
