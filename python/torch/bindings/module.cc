#include <remat/python/torch/bindings/bindings.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>
#include <remat/python/torch/ops/dispatch.h>
#include <remat/python/torch/storage/exposure.h>
#include <remat/python/torch/storage/managed_storage.h>

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Storage.h>

namespace remat::internal {
namespace {

// Binds an action on an arena as a function whose first argument names the device.
template <class Result, class... Arguments>
auto on_arena(Result (*action)(DeviceArena&, Arguments...)) {
  return [action](const std::string& device, Arguments... arguments) {
    DeviceArena& arena = arena_named(device);
    return arena.with_turn([&] { return action(arena, arguments...); });
  };
}

void bind_budgets(py::module_& module) {
  module.def("parse_bytes", [](const std::string& text) {
    try {
      return parse_bytes(text);
    } catch (const Error& error) {
      throw py::value_error(error.what());
    }
  });
  module.def("set_budget", [](const std::string& device, std::optional<size_t> budget, size_t host_budget) {
    DeviceArena* arena = nullptr;
    {
      const Turn turn;
      arena = &DeviceArena::of(c10::Device(device));
    }
    watch_ops();
    arena->with_turn([&] {
      // The host's grows first and shrinks last, so that tensors always have the most room.
      const size_t before = arena->host_budget();
      arena->set_host_budget(std::max(before, host_budget));
      try {
        arena->set_budget(budget);
      } catch (...) {
        if (arena->engine().residency().host().sole_bytes() <= before) arena->set_host_budget(before);
        throw;
      }
      arena->set_host_budget(host_budget);
    });
  });
  module.def("clear_budget", on_arena(+[](DeviceArena& arena) { arena.clear_budget(); }));
  module.def("has_budget", [](const std::string& device) {
    const DeviceArena* arena = DeviceArena::find(c10::Device(device));
    return arena != nullptr && arena->is_active();
  });
  module.def("budget_bytes", on_arena(+[](DeviceArena& arena) { return arena.budget(); }));
  module.def("host_budget_bytes", on_arena(+[](DeviceArena& arena) { return arena.host_budget(); }));
  module.def("set_policy", on_arena(+[](DeviceArena& arena, const std::string& name) { arena.policy().set(name); }));
  module.def("set_recompute_limit",
             on_arena(+[](DeviceArena& arena, uint64_t limit) { arena.engine().set_recompute_limit(limit); }));
  module.def("wait_for_plan", [](const std::string& device) {
    const auto search =
        on_arena(+[](DeviceArena& arena) { return arena.policy().plans().search_in_progress(); })(device);
    const py::gil_scoped_release let_python_run;
    if (search.valid()) search.wait();
  });
}

const ManagedStorage* managed_storage_of(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_near_arena(*tensor.unsafeGetTensorImpl());
  return storage == nullptr ? nullptr : ManagedStorage::of(storage);
}

void bind_tensors(py::module_& module) {
  module.def("expose", [](py::handle object, bool to_stranger) {
    const Taker taker = to_stranger ? Taker::kStranger : Taker::kKernel;
    if (THPVariable_Check(object.ptr())) {
      expose(*THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl(), taker, kBehindPointer);
    } else if (THPStorage_Check(object.ptr())) {
      expose(*THPStorage_Unpack(object.ptr()).unsafeGetStorageImpl(), taker, kBehindPointer);
    }
  });
  module.def("is_evicted", [](const at::Tensor& tensor) {
    const Turn turn;
    const ManagedStorage* managed = managed_storage_of(tensor);
    return managed != nullptr && !managed->value()->resident;
  });
  module.def("may_wait_on_host", [](const at::Tensor& tensor) {
    const Turn turn;
    const ManagedStorage* managed = managed_storage_of(tensor);
    return managed != nullptr && managed->arena().engine().residency().host().is_on();
  });
  module.def("evict_all", on_arena(+[](DeviceArena& arena) { arena.engine().evict_all(); }));
  module.def("set_stressed", on_arena(+[](DeviceArena& arena, bool is_stressed) { arena.is_stressed = is_stressed; }));
}

}  // namespace

DeviceArena& arena_named(const std::string& device) {
  DeviceArena* arena = DeviceArena::find(c10::Device(device));
  require(arena != nullptr, device, " has had no budget; call remat.set_budget(..., device=\"", device, "\") first");
  return *arena;
}

void throw_python_out_of_memory(const std::string& message) {
  const py::gil_scoped_acquire with_python;
  PyErr_SetString(py::module_::import("remat").attr("OutOfMemory").ptr(), message.c_str());
  throw py::error_already_set();
}

}  // namespace remat::internal

PYBIND11_MODULE(_C, module) {
  using namespace remat::internal;
  py::register_local_exception_translator([](std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    }
  });
  bind_budgets(module);
  bind_tensors(module);
  bind_account(module);
  bind_modules(module);
  bind_python_kernels(module);
}
