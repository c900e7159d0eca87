#pragma once

#include <remat/device/backend.h>

namespace remat::internal {

// For the back end of the GPU with that index.
std::unique_ptr<Link> make_cuda_link(Backend& backend, int index, AddNote add_note);

}  // namespace remat::internal
