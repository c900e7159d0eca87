// The parts of the module remat._C. python/remat/_C.pyi says what each offers.
#pragma once

#include <remat/python/torch/arena/device_arena.h>

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

namespace remat::internal {

// Throws if the device has never had a budget.
DeviceArena& arena_named(const std::string& device);

void bind_account(py::module_& module);
void bind_generators(py::module_& module);
void bind_modules(py::module_& module);
void bind_python_kernels(py::module_& module);
void bind_storages(py::module_& module);

// Of a tensor or a storage, as storage_near_arena() has it. Null for any other object.
c10::StorageImpl* storage_of(py::handle object);

// The next call of each module looks at all of its tensors again.
void survey_modules_anew();

// Tells the running profiles of a module's call.
void note_call(Origin origin, const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs);

}  // namespace remat::internal
