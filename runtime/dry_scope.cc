#include <remat/runtime/dry_scope.h>

#include <remat/device/check.h>
#include <remat/runtime/context.h>

namespace remat::internal {
namespace {

thread_local DryScope* dry_scope = nullptr;
std::atomic<uint64_t> last_dry_serial = 0;

}  // namespace

DryScope::DryScope() : serial_(++last_dry_serial) {
  require(dry_scope == nullptr, "dry_run: this thread is in a dry run already");
  dry_scope = this;
}

DryScope::~DryScope() { dry_scope = nullptr; }

DryScope* DryScope::current() { return dry_scope; }

uint64_t DryScope::current_serial() { return dry_scope == nullptr ? 0 : dry_scope->serial_; }

std::shared_ptr<Context> DryScope::stand_in_for(Device device) {
  std::shared_ptr<Context>& context = contexts_[device];
  if (!context) context = std::make_shared<Context>(device, Context::Mode::kDry);
  return context;
}

void require_readable(const char* op, const Storage& storage) {
  if (storage.dry_run == DryScope::current_serial()) return;
  require(!storage.shape_only, op, ": the tensor has no values: it belongs to a dry run that has ended, or that ",
          "another thread is making");
  require(storage.device == kCPU, op, ": a dry run cannot use a tensor that was put on ", storage.device,
          " before it began; make the model and move the data inside it");
}

void require_changeable(const char* op, const Storage& storage) {
  require_readable(op, storage);
  require(
      dry_scope == nullptr || storage.dry_run == DryScope::current_serial(), op,
      ": a dry run cannot change a tensor that was made before it began; make the model and the optimizer inside it");
}

}  // namespace remat::internal
