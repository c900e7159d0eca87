#include <remat/runtime/tensor/device_lock.h>

#include <utility>
#include <vector>

namespace remat::internal {
namespace {

using Objects = std::vector<std::shared_ptr<const void>>;

// Both are trivial, since tensors in statics are released after the thread's other variables are gone.
thread_local int locks_held = 0;
thread_local Objects* put_off = nullptr;

// Destroying one object may put off the next, as along a chain of ops. That joins the list, so nothing recurses.
void destroy_put_off() {
  ++locks_held;
  while (!put_off->empty()) {
    const std::shared_ptr<const void> object = std::move(put_off->back());
    put_off->pop_back();
  }
  delete std::exchange(put_off, nullptr);
  --locks_held;
}

}  // namespace

void DeviceMutex::lock() {
  mutex_.lock();
  ++locks_held;
}

bool DeviceMutex::try_lock() {
  if (!mutex_.try_lock()) return false;
  ++locks_held;
  return true;
}

void DeviceMutex::unlock() {
  mutex_.unlock();
  if (--locks_held == 0 && put_off != nullptr) destroy_put_off();
}

void destroy_when_unlocked(std::shared_ptr<const void> object) {
  if (locks_held == 0) return;
  if (put_off == nullptr) put_off = new Objects;
  put_off->push_back(std::move(object));
}

}  // namespace remat::internal
