// Gives PyTorch's modules their names, and finds the tensors that outlive a step: weights, buffers and optimizer state.
// All of this runs with the GIL.
#include <remat/python/torch/bindings/bindings.h>

#include <remat/python/torch/ops/dispatch.h>
#include <remat/python/torch/ops/kernel.h>
#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/storage/exposure.h>

#include <c10/core/GradMode.h>
#include <torch/csrc/Exceptions.h>

namespace remat::internal {
namespace {

struct KnownModule {
  explicit KnownModule(py::handle module) : tag(py::type::handle_of(module).attr("__name__").cast<std::string>()) {}

  ModuleTag tag;
  py::weakref watch;  // forgets the module when it goes
  uint64_t last_round = 0;
};

struct LastingTensor {
  at::Tensor tensor;
  MemoryKind kind;
  const char* name;
  ModuleId owner;
};

class Modules {
 public:
  static Modules& instance() {
    static auto* const modules = new Modules;
    return *modules;
  }

  ModuleId id_of(py::handle module) const {
    const auto found = known_.find(module.ptr());
    return found == known_.end() ? kNoModule : found->second.tag.id();
  }

  // As of the latest survey that found it.
  ModuleId owner_of(py::handle parameter) const {
    const auto found = owners_.find(parameter.ptr());
    return found == owners_.end() ? kNoModule : found->second;
  }

  // Names the module's descendants, and lists their tensors. It passes over those that were visited in this round,
  // which lasts until the program has run about as many ops as the round has made visits. So thousands of modules that
  // each hold one large one do not each pay for it.
  std::vector<LastingTensor> survey(py::handle module) {
    // Without gradients less depends on it, and the ops are often tiny.
    const uint64_t due = c10::GradMode::is_enabled() ? visits_in_round_ / 2 : visits_in_round_ * 16;
    if (count_launches() - launches_before_round_ >= due) begin_round();
    std::vector<LastingTensor> tensors;
    if (owners_.size() > kMostOwners) owners_.clear();
    KnownModule& known = know(module);
    known.last_round = 0;
    visit(module, known, tensors);
    return tensors;
  }

  void begin_round() {
    ++round_;
    visits_in_round_ = 0;
    launches_before_round_ = count_launches();
  }

 private:
  // PyTorch gives no notice when a parameter is freed.
  static constexpr size_t kMostOwners = 1 << 18;

  KnownModule& know(py::handle module) {
    const auto [entry, is_new] = known_.try_emplace(module.ptr(), module);
    KnownModule& known = entry->second;
    if (is_new) {
      known.watch = py::weakref(
          module, py::cpp_function([this, key = module.ptr()](py::handle /*watch*/) { known_.erase(key); }));
    }
    return known;
  }

  // A scripted module keeps these in something else.
  static py::dict entries(const py::dict& attributes, const py::str& name) {
    PyObject* found = PyDict_GetItem(attributes.ptr(), name.ptr());
    return found != nullptr && PyDict_Check(found) ? py::reinterpret_borrow<py::dict>(found) : py::dict();
  }

  void visit(py::handle module, KnownModule& known, std::vector<LastingTensor>& tensors) {  // NOLINT(misc-no-recursion)
    if (std::exchange(known.last_round, round_) == round_) return;
    ++visits_in_round_;
    const py::dict attributes = module.attr(dict_);
    for (const auto& [group, name] : {std::pair(&parameters_, "parameters"), std::pair(&buffers_, "buffers")}) {
      for (const auto& [key, tensor] : entries(attributes, *group)) {
        if (!THPVariable_Check(tensor.ptr())) continue;
        tensors.push_back({THPVariable_Unpack(tensor.ptr()), MemoryKind::kWeights, name, known.tag.id()});
        owners_[tensor.ptr()] = known.tag.id();
      }
    }
    for (const auto& [key, child] : entries(attributes, modules_)) {
      if (child.is_none()) continue;
      KnownModule& below = know(child);
      if (!below.tag.has_parent()) below.tag.set_parent(known.tag, py::str(key));
      visit(child, below, tensors);
    }
  }

  absl::node_hash_map<PyObject*, KnownModule> known_;
  absl::flat_hash_map<PyObject*, ModuleId> owners_;
  uint64_t round_ = 1;
  uint64_t visits_in_round_ = 0;
  uint64_t launches_before_round_ = 0;
  py::str dict_ = "__dict__";
  py::str parameters_ = "_parameters";
  py::str buffers_ = "_buffers";
  py::str modules_ = "_modules";
};

void mark_all(const std::vector<LastingTensor>& all) {
  if (is_within_remat()) return;
  for (auto next = all.begin(); next != all.end();) {
    const auto arena_of = [](const LastingTensor& lasting) {
      const c10::StorageImpl* storage = storage_near_arena(*lasting.tensor.unsafeGetTensorImpl());
      return storage == nullptr ? nullptr : DeviceArena::find(storage->device());
    };
    DeviceArena* arena = arena_of(*next);
    const auto end =
        std::find_if(next, all.end(), [&](const LastingTensor& lasting) { return arena_of(lasting) != arena; });
    if (arena != nullptr) {
      arena->with_op_lock([&] {
        for (const auto& [tensor, kind, name, owner] : std::span(next, end))
          mark_lasting(*tensor.unsafeGetTensorImpl(), kind, name, owner);
      });
    }
    next = end;
  }
}

ModuleId enter_module(py::handle module) {
  const ModuleId outer = current_module();
  if (outer == kNoModule) {
    watch_ops();
    mark_all(Modules::instance().survey(module));
    begin_top_level_call(Modules::instance().id_of(module));
  }
  // One that was made for this call alone is part of its caller.
  if (const ModuleId id = Modules::instance().id_of(module); id != kNoModule) set_current_module(id);
  return outer;
}

// `state` is an optimizer's: for each parameter, a dictionary.
void leave_optimizer(const py::dict& state) {
  set_in_optimizer(false);
  std::vector<LastingTensor> tensors;
  for (const auto& [parameter, entries] : state) {
    if (!PyDict_Check(entries.ptr())) continue;
    const ModuleId owner = Modules::instance().owner_of(parameter);
    for (const auto& [key, tensor] : py::reinterpret_borrow<py::dict>(entries)) {
      if (THPVariable_Check(tensor.ptr()))
        tensors.push_back({THPVariable_Unpack(tensor.ptr()), MemoryKind::kOptimizerState, "optimizer state", owner});
    }
  }
  mark_all(tensors);
}

}  // namespace

void survey_modules_anew() { Modules::instance().begin_round(); }

void bind_modules(py::module_& module) {
  module.def("survey_module", [](py::handle model) {
    Modules::instance().begin_round();
    mark_all(Modules::instance().survey(model));
  });
  // These run for each call of a module, where pybind11 would take longer than they do.
  static std::array<PyMethodDef, 3> functions{{{"enter_module",
                                                [](PyObject* /*unused*/, PyObject* called) -> PyObject* {
                                                  HANDLE_TH_ERRORS
                                                  return PyLong_FromUnsignedLong(enter_module(called));
                                                  END_HANDLE_TH_ERRORS
                                                },
                                                METH_O, nullptr},
                                               {"leave_module",
                                                [](PyObject* /*unused*/, PyObject* outer) -> PyObject* {
                                                  set_current_module(
                                                      static_cast<ModuleId>(PyLong_AsUnsignedLong(outer)));
                                                  Py_RETURN_NONE;
                                                },
                                                METH_O, nullptr},
                                               {}}};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) throw py::error_already_set();
  module.def("note_call", [](const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs) {
    const Origin origin = origin_of_next_op();
    if (origin.pass == Pass::kForward && !is_within_remat()) note_call(origin, inputs, outputs);
  });
  module.def("enter_optimizer", [] { set_in_optimizer(true); });
  module.def("leave_optimizer", leave_optimizer);
}

}  // namespace remat::internal
