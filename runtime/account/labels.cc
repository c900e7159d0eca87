#include <remat/runtime/account/labels.h>

namespace remat::internal {

Labels::Labels(Engine& engine)
    : labels_(engine.values()), origins_(engine.recipes()), subscription_(engine.observers(), *this) {}

std::string Labels::shape_of(const Value& value) const {
  return value.is_held() && labels_[value].holder != nullptr ? labels_[value].holder->shape() : "";
}

void Labels::on_create(const Value& value, const char* name, size_t asked_bytes) {
  Label& label = labels_[value];  // field by field, since copying a whole new one stalls the processor
  label.name = name;
  label.origin = current_origin();
  label.padding = static_cast<uint16_t>(value.bytes - asked_bytes);
}

void Labels::on_create_twin(const Value& twin, const Value& original) {
  const Label& label = labels_[original];
  labels_[twin] = {.name = label.name, .origin = label.origin, .kind = label.kind};
}

void Labels::on_create_scratch(const Value& scratch, const Recipe& recipe) {
  labels_[scratch] = {.name = recipe.name, .origin = origins_[recipe], .kind = MemoryKind::kWorkspace};
}

}  // namespace remat::internal
