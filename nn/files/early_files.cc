#include <remat/nn/files/early_files.h>

#include <remat/runtime/tensor/tensor_impl.h>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <set>

namespace remat::internal {

WeightSources without_unused_weights(const WeightSources& weights, const nn::Module& model) {
  const std::vector<NamedSlot> slots = slots_of(model);
  absl::flat_hash_set<const TensorImpl*> saved_rightly;
  for (const NamedSlot& slot : slots) {
    if (!slot.was_reassigned() && weights.contains(slot.name)) {
      saved_rightly.insert(&impl_of(slot.tensor));
    }
  }
  absl::flat_hash_set<std::string> unused;
  for (const NamedSlot& slot : slots) {
    if (slot.was_reassigned() && (!slot.tensor.defined() || saved_rightly.contains(&impl_of(slot.tensor)))) {
      unused.insert(slot.name);
    }
  }
  WeightSources used;
  for (const auto& [name, source] : weights) {
    if (!unused.contains(name)) used.insert(name, source);
  }
  return used;
}

NamedTensors with_present_positions(const NamedTensors& state, const nn::Module& model,
                                    const optim::Optimizer& optimizer) {
  // A list that the program made itself has not changed.
  const Tensors& parameters = optimizer.parameters();
  if (!std::ranges::equal(parameters, model.parameters(), &Tensor::is_same)) return state;
  absl::flat_hash_map<const TensorImpl*, size_t> positions;
  for (size_t i = 0; i < parameters.size(); ++i) positions[&impl_of(parameters[i])] = i;

  // The empty pointer is that of a member which began undefined, and so was never listed.
  std::set<std::weak_ptr<TensorImpl>, std::owner_less<>> listed{std::weak_ptr<TensorImpl>()};
  absl::flat_hash_map<std::string, std::string> present_positions;
  for (const NamedSlot& slot : slots_of(model)) {
    const size_t early_position = listed.size() - 1;
    if (!slot.is_parameter() || !listed.insert(slot.first).second) continue;
    const auto found = positions.find(slot.first.lock().get());
    if (found != positions.end()) present_positions[std::to_string(early_position)] = std::to_string(found->second);
  }

  NamedTensors moved;
  for (const auto& [key, tensor] : state) {
    const std::string position = key.substr(0, key.find('.'));
    const auto found = present_positions.find(position);
    // An unused weight has no state, so the program must have left those out of its list.
    if (found == present_positions.end()) return state;
    moved.insert(found->second + key.substr(position.size()), tensor);
  }
  return moved;
}

}  // namespace remat::internal
