// Which module and pass a thread is working for, so that memory and time can be put down to them.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <typeinfo>
#include <utility>

namespace remat {

enum class Pass : uint8_t { kForward, kBackward, kUpdate };
// Buffers count as weights. Batches, and the gradients of activations, count as activations.
enum class MemoryKind : uint8_t { kWeights, kGradients, kOptimizerState, kActivations, kWorkspace };

namespace internal {

inline constexpr size_t kMemoryKinds = 5;

// "forward", "backward" or "update".
const char* pass_name(Pass pass);
// "weights", "gradients", "optimizer state", "activations" or "workspace".
const char* kind_name(MemoryKind kind);

using ModuleId = uint32_t;
inline constexpr ModuleId kNoModule = 0;

struct Origin {
  ModuleId module = kNoModule;
  Pass pass = Pass::kForward;
};

Origin& current_origin();

class OriginScope {
 public:
  explicit OriginScope(Origin origin) : previous_(std::exchange(current_origin(), origin)) {}
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;
  ~OriginScope() { current_origin() = previous_; }

 private:
  Origin previous_;
};

struct ModuleName {
  std::string path;  // dotted; a module with no parent goes by its type, in brackets
  std::string type;
};
ModuleName name_of(ModuleId module);
// "Linear" for remat::nn::LinearImpl.
std::string short_name(const std::type_info& type);

// Gives a module an id, by which its name can be found for as long as the tag exists.
class ModuleTag {
 public:
  // With no type, that of the class is used.
  explicit ModuleTag(std::string type = "", std::string name = "");
  ModuleTag(const ModuleTag&) = delete;
  ModuleTag& operator=(const ModuleTag&) = delete;
  ~ModuleTag();

  ModuleId id() const { return id_; }
  bool has_parent() const { return parent_.load(std::memory_order_relaxed) != kNoModule; }
  // A module that is shared keeps its first name.
  void set_parent(const ModuleTag& parent, const std::string& name);
  // A base class's constructor cannot know it.
  void set_class(const std::type_info& type) const { class_.store(&type, std::memory_order_relaxed); }
  std::string type() const;

 private:
  friend ModuleName name_of(ModuleId module);

  ModuleId id_;
  std::atomic<ModuleId> parent_ = kNoModule;
  const std::string type_;
  std::string name_;
  mutable std::atomic<const std::type_info*> class_ = nullptr;
};

}  // namespace internal
}  // namespace remat
