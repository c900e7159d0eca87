// While a thread is in a dry run, every device but plain "cpu" is a stand-in with no memory. Plain "cpu" stays real,
// since the user's data lies there, but what ops make on it has a shape and no values.
#pragma once

#include <remat/runtime/tensor_impl.h>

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

// A dry run leaves the program's own tensors as they were, and its tensors are of no use outside it.
void require_readable(const char* op, const Storage& storage);
void require_changeable(const char* op, const Storage& storage);

}  // namespace remat::internal
