#include <remat/runtime/account/origin.h>

#include <absl/container/flat_hash_map.h>
#include <cxxabi.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <mutex>

namespace remat::internal {

const char* pass_name(Pass pass) { return std::array{"forward", "backward", "update"}.at(static_cast<size_t>(pass)); }

const char* kind_name(MemoryKind kind) {
  return std::array{"weights", "gradients", "optimizer state", "activations", "workspace"}.at(
      static_cast<size_t>(kind));
}

namespace {

struct TagRegistry {
  std::mutex mutex;
  absl::flat_hash_map<ModuleId, const ModuleTag*> tags;
  ModuleId last_id = kNoModule;

  const ModuleTag* find(ModuleId id) const {
    const auto found = tags.find(id);
    return found == tags.end() ? nullptr : found->second;
  }
};

// Never destroyed: modules in statics may outlive it.
TagRegistry& tag_registry() {
  static auto* const instance = new TagRegistry;
  return *instance;
}

}  // namespace

std::string short_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> demangled(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                         std::free);
  std::string name = demangled ? demangled.get() : type.name();
  name.resize(std::min(name.find('<'), name.size()));
  name.erase(0, name.rfind(':') + 1);
  if (name.size() > 4 && name.ends_with("Impl")) name.resize(name.size() - 4);
  return name;
}

Origin& current_origin() {
  thread_local Origin origin;
  return origin;
}

ModuleName name_of(ModuleId module) {
  if (module == kNoModule) return {"(no module)", ""};
  TagRegistry& registry = tag_registry();
  const std::lock_guard lock(registry.mutex);
  const ModuleTag* tag = registry.find(module);
  if (tag == nullptr) return {"(a deleted module)", ""};
  ModuleName name{tag->name_, tag->type()};
  if (name.path.empty()) return {"(" + (name.type.empty() ? "model" : name.type) + ")", name.type};
  for (tag = registry.find(tag->parent_); tag != nullptr && !tag->name_.empty(); tag = registry.find(tag->parent_)) {
    name.path.insert(0, tag->name_ + ".");
  }
  return name;
}

ModuleTag::ModuleTag(std::string type, std::string name) : type_(std::move(type)), name_(std::move(name)) {
  TagRegistry& registry = tag_registry();
  const std::lock_guard lock(registry.mutex);
  id_ = ++registry.last_id;
  while (id_ == kNoModule || !registry.tags.emplace(id_, this).second) id_ = ++registry.last_id;
}

ModuleTag::~ModuleTag() {
  const std::lock_guard lock(tag_registry().mutex);
  tag_registry().tags.erase(id_);
}

void ModuleTag::set_parent(const ModuleTag& parent, const std::string& name) {
  const TagRegistry& registry = tag_registry();
  const std::lock_guard lock(tag_registry().mutex);
  if (registry.find(parent_) != nullptr) return;
  for (const ModuleTag* above = &parent; above != nullptr; above = registry.find(above->parent_)) {
    if (above == this) return;
  }
  parent_ = parent.id_;
  name_ = name;
}

std::string ModuleTag::type() const {
  const std::type_info* known = class_.load(std::memory_order_relaxed);
  return type_.empty() && known != nullptr ? short_name(*known) : type_;
}

}  // namespace remat::internal
