#pragma once

#include <remat/device/cuda/status.h>

#include <memory>
#include <type_traits>

namespace remat::internal {

template <auto Destroy>
struct CallOnDelete {
  template <class Handle>
  void operator()(Handle handle) const {
    Destroy(handle);  // a failure here has nobody to go to, and is usual once the process is exiting
  }
};

// A handle of one of NVIDIA's C libraries, destroyed with its owner.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, CallOnDelete<Destroy>>;

// For the runtime's usual `status create(Handle*, arguments...)`.
template <class OwnedHandle, class Create, class... Arguments>
OwnedHandle create_owned(const char* call, Create create, Arguments... arguments) {
  typename OwnedHandle::pointer handle = nullptr;
  check(create(&handle, arguments...), call);
  return OwnedHandle(handle);
}

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using PinnedMemory = Owned<void*, cudaFreeHost>;

inline Event make_event(unsigned flags) {
  return create_owned<Event>("cudaEventCreate", cudaEventCreateWithFlags, flags);
}

}  // namespace remat::internal
