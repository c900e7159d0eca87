// The lock of a device, and what must wait until it is open again.
#pragma once

#include <memory>
#include <mutex>

namespace remat::internal {

class DeviceMutex {
 public:
  void lock();
  bool try_lock();
  // The thread's last unlock also runs what destroy_when_unlocked() has put off.
  void unlock();

 private:
  std::mutex mutex_;
};

// Drops a user's object once this thread holds no device's lock. Its destructor may release tensors, which takes one.
void destroy_when_unlocked(std::shared_ptr<const void> object);

}  // namespace remat::internal
