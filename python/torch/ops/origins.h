// Which module and pass PyTorch is working for on this thread.
#pragma once

#include <remat/runtime/account/origin.h>

#include <functional>

namespace remat::internal {

Origin origin_of_next_op();
// Whether autograd is storing a parameter's gradient.
bool is_accumulating_gradient();
// Within a backward pass. Only the first call in a pass counts, for each `key`. It needs the op lock.
void when_backward_ends(const void* key, std::function<void()> action);

// The module that this thread is in, going forward.
ModuleId current_module();
void set_current_module(ModuleId module);
// Call before set_current_module(), for a module that no other has called.
void begin_top_level_call(ModuleId module);
// Whether a backward pass may come for what this thread computes. An autograd.Function runs with gradients off.
bool gradients_may_follow();

// Finds loops that call a module with no gradients and carry state from call to call, as generation does with its
// cache. Recomputing that state would replay the whole loop, so their results get no lineage. Each call needs the
// state lock.
class LoopMark {
 public:
  // An op makes or writes the tensor.
  void stamp();
  void note_use();
  // The tensor is freed or overwritten.
  void note_replaced() const;
  static bool is_in_loop();

 private:
  uint32_t call_ = 0;  // the top-level call that made it; 0 if there was none, or it had gradients
  ModuleId module_ = kNoModule;
  bool is_carried_ = false;  // a later call of that module has used it
};

// Between an optimizer's hooks. Its closure may still run a forward and a backward pass.
void set_in_optimizer(bool is_in_optimizer);

}  // namespace remat::internal
