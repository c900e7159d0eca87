#pragma once

#include <cuda.h>

namespace remat::internal {

void* find_driver_function(const char* name);

// The driver's functions are looked up at run time, so that a program starts on a machine with no driver.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(find_driver_function(name));
}

// Throws an Error that names the call and the driver's reason.
void check_driver(CUresult status, const char* call);

}  // namespace remat::internal
