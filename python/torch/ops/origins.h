// Which module and pass PyTorch is working for on this thread.
#pragma once

#include <remat/runtime/account/origin.h>

namespace remat::internal {

Origin origin_of_next_op();
// Whether autograd is storing a parameter's gradient.
bool is_accumulating_gradient();

// The module that this thread is in, going forward.
ModuleId current_module();
void set_current_module(ModuleId module);
// Between an optimizer's hooks. Its closure may still run a forward and a backward pass.
void set_in_optimizer(bool is_in_optimizer);

}  // namespace remat::internal
