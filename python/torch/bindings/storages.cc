// What Python's hooks do with a tensor's bytes and its address.
#include <remat/python/torch/bindings/bindings.h>

#include <remat/python/torch/storage/borrow.h>
#include <remat/python/torch/storage/exposure.h>

#include <torch/csrc/Storage.h>

namespace remat::internal {
namespace {

const ManagedStorage* managed_storage_of(py::handle object) {
  c10::StorageImpl* storage = storage_of(object);
  return storage == nullptr ? nullptr : ManagedStorage::of(storage);
}

py::object call_borrowing(py::handle object, bool is_written, const py::function& function) {
  c10::StorageImpl* storage = storage_of(object);
  if (storage == nullptr) return function();
  if (is_within_remat()) {
    require_open(*storage);
    return function();
  }
  const BorrowScope borrowed({{{storage, is_written}}});
  return function();
}

// Nothing if the object's own data_ptr() should answer.
std::optional<uintptr_t> address_to_compare(py::handle object, bool may_be_read) {
  c10::StorageImpl* storage = storage_of(object);
  if (storage == nullptr || is_within_remat()) return std::nullopt;
  size_t offset = 0;
  if (THPVariable_Check(object.ptr())) {
    const c10::TensorImpl& tensor = *THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl();
    if (tensor.is_python_dispatch() || tensor.numel() == 0) return std::nullopt;
    offset = static_cast<size_t>(tensor.storage_offset()) * tensor.itemsize();
  }
  return DeviceArena::find(storage->device())->with_op_lock([&]() -> std::optional<uintptr_t> {
    ManagedStorage* managed = ManagedStorage::of(storage);
    if (managed == nullptr) return reinterpret_cast<uintptr_t>(storage->data()) + offset;
    Shadow* shadow = managed->shadow();
    if (shadow == nullptr) return std::nullopt;
    if (may_be_read && storage->device().is_cpu()) shadow->fill_and_keep();
    return reinterpret_cast<uintptr_t>(shadow->address()) + offset;
  });
}

}  // namespace

c10::StorageImpl* storage_of(py::handle object) {
  if (THPVariable_Check(object.ptr()))
    return storage_near_arena(*THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl());
  return THPStorage_Check(object.ptr()) ? storage_near_arena(THPStorage_Unpack(object.ptr()).unsafeGetStorageImpl())
                                        : nullptr;
}

void bind_storages(py::module_& module) {
  module.def("expose", [](py::handle object, bool to_unknown_code) {
    if (c10::StorageImpl* storage = storage_of(object))
      expose(*storage, to_unknown_code ? Taker::kUnknownCode : Taker::kExtension, kBehindPointer);
  });
  module.def("call_borrowing", call_borrowing);
  module.def("address_to_compare", address_to_compare);
  module.def("handle_faults", [] {
    if (DeviceArena::find(c10::kCPU) != nullptr) Shadow::handle_faults();
  });
  module.def("is_evicted", [](py::handle tensor) {
    const OpLock op_lock;
    const ManagedStorage* managed = managed_storage_of(tensor);
    return managed != nullptr && !managed->value()->resident;
  });
  module.def("is_deferred", [](py::handle tensor) {
    const OpLock op_lock;
    const ManagedStorage* managed = managed_storage_of(tensor);
    return managed != nullptr && managed->value()->is_deferred;
  });
  module.def("is_in_parts", [](py::handle tensor) {
    const OpLock op_lock;
    const ManagedStorage* managed = managed_storage_of(tensor);
    return managed != nullptr && managed->is_in_parts();
  });
  module.def("may_wait_on_host", [](py::handle tensor) {
    const OpLock op_lock;
    const ManagedStorage* managed = managed_storage_of(tensor);
    return managed != nullptr && managed->arena().engine().host().has_budget();
  });
}

}  // namespace remat::internal
