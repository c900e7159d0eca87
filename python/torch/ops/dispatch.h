// Intercepts every op that touches a tensor's bytes.
//
// It registers a kernel for each at the key BackendSelect. Every call passes that key, on every thread, after autograd,
// autocast, vmap and tensor subclasses have had their say and just before the CPU's or the GPU's kernel. Views and ops
// that are made of others get no kernel, and so cost nothing.
#pragma once

namespace remat::internal {

// The first call covers all ops, and each later one those defined since. It cannot be undone.
void watch_ops();

}  // namespace remat::internal
