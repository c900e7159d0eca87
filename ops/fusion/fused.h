#pragma once

#include <remat/runtime/tensor/fusion/chain.h>

namespace remat::internal {

// Compiles what has not been compiled yet.
Preparation prepare_cuda_chain(const Chain& chain, int device_index);
void run_cuda_chain(const Launch& launch);

}  // namespace remat::internal
