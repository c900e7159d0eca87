// Makes Python's calls of a torch.Generator take the op lock.
//
// A recomputation of a random op sets the generator back for a moment, which no other thread may see. And get_state()
// allocates while it holds the generator's mutex, which a recomputation would need.
#include <remat/python/torch/bindings/bindings.h>

#include <remat/python/torch/storage/borrow.h>
#include <remat/python/torch/storage/exposure.h>

#include <torch/csrc/Exceptions.h>

namespace remat::internal {
namespace {

constexpr size_t kMostMethods = 24;
std::array<PyCFunction, kMostMethods> original_methods{};

PyObject* call_with_op_lock(PyCFunction method, PyObject* self, PyObject* argument) {
  HANDLE_TH_ERRORS
  if (is_within_remat()) return method(self, argument);
  // A state may be a tensor, or be in a tuple.
  std::vector<Borrow::Item> states;
  const bool is_tuple = argument != nullptr && PyTuple_Check(argument);
  for (Py_ssize_t i = 0; argument != nullptr && i < (is_tuple ? PyTuple_GET_SIZE(argument) : 1); ++i) {
    if (c10::StorageImpl* storage = storage_of(is_tuple ? PyTuple_GET_ITEM(argument, i) : argument))
      states.push_back({storage, false});
  }
  const BorrowScope borrowed(states);
  const OpLock op_lock;
  return method(self, argument);
  END_HANDLE_TH_ERRORS
}

template <size_t... kPositions>
constexpr std::array<PyCFunction, kMostMethods> make_wrappers(std::index_sequence<kPositions...> /*all*/) {
  return {+[](PyObject* self, PyObject* argument) {
    return call_with_op_lock(original_methods[kPositions], self, argument);
  }...};
}

}  // namespace

// The class cannot be changed from Python. Its table of methods can, and that also covers those that are bound already.
void bind_generators(py::module_& module) {
  module.def("guard_generators", [](const py::type& generator) {
    constexpr auto kWrappers = make_wrappers(std::make_index_sequence<kMostMethods>());
    PyMethodDef* methods = reinterpret_cast<PyTypeObject*>(generator.ptr())->tp_methods;
    for (size_t i = 0; i < kMostMethods && methods[i].ml_name != nullptr; ++i) {
      const bool has_that_signature = methods[i].ml_flags == METH_NOARGS || methods[i].ml_flags == METH_O;
      if (has_that_signature && original_methods[i] == nullptr)
        original_methods[i] = std::exchange(methods[i].ml_meth, kWrappers[i]);
    }
  });
}

}  // namespace remat::internal
