// The back ends' links to the host.
#pragma once

#include <remat/allocator/link.h>
#include <remat/device/backend.h>

#include <functional>

namespace remat::internal {

// Takes something that the statistics should tell the user.
using AddNote = std::function<void(std::string)>;

// The back end outlives each. The first also serves a stand-in for a GPU.
std::unique_ptr<Link> make_cpu_link(Backend& backend);
std::unique_ptr<Link> make_cuda_link(Backend& backend, int index, AddNote add_note);

}  // namespace remat::internal
