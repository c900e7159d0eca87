#include <remat/runtime/engine/holders.h>

#include <remat/device/bytes.h>
#include <remat/device/check.h>

#include <algorithm>

namespace remat::internal {
namespace {

// Null if the value can be evicted.
const char* reason_to_hold(const Value& value, const Candidates& candidates) {
  if (value.fixed) return value.live ? value.label : "released inputs that live tensors are recomputed from";
  if (value.pins > 0) return "operands in use";
  return candidates.is_irreplaceable(value, candidates.room()) ? "tensors whose recomputation would not fit" : nullptr;
}

template <class Key, class Held, class Name>
std::string list_largest(const std::map<Key, Held>& all, Name name) {
  constexpr size_t kNamed = 5;
  std::vector<std::pair<Key, Held>> sorted(all.begin(), all.end());
  std::stable_sort(sorted.begin(), sorted.end(), [](auto& a, auto& b) { return a.second.bytes > b.second.bytes; });
  std::string text;
  for (size_t i = 0; i < sorted.size() && i < kNamed; ++i) {
    const Held& held = sorted[i].second;
    text += concat(i == 0 ? "" : "; ", name(sorted[i].first), ", ", format_bytes(held.bytes), " in ", held.tensors,
                   held.tensors == 1 ? " tensor" : " tensors");
  }
  return text;
}

}  // namespace

Holders::Holders(const Arena& arena, const Candidates& candidates) {
  for (const Block* block = arena.lowest(); block != nullptr; block = block->above) {
    if (block->is_hole()) continue;
    const Value& value = *static_cast<const Value*>(block->owner);
    const char* reason = reason_to_hold(value, candidates);
    if (reason == nullptr) continue;
    for (Held* held : {&by_reason_[reason], &by_module_[value.origin.module]}) {
      held->bytes += block->bytes;
      ++held->tensors;
    }
    bytes_ += block->bytes;
    if (value.kind < MemoryKind::kActivations) model_bytes_ += block->bytes;
  }
}

std::string Holders::account() const {
  std::string text = concat(exact_bytes(bytes_), " cannot be evicted");
  if (bytes_ > 0) text += ", held by: " + list_largest(by_reason_, std::identity());
  if (by_module_.size() > by_module_.count(kNoModule)) {
    text += ".\nThe largest holders by module: " + list_largest(by_module_, [](auto id) { return name_of(id).path; });
  }
  if (2 * model_bytes_ <= bytes_) return text + ".\nRaise the budget, or use a smaller batch or smaller inputs";
  return concat(text, ".\nWeights, gradients and optimizer state take ", format_bytes(model_bytes_),
                " so far, and at least that at any batch size. Raise the budget, freeze parameters, or use a smaller ",
                "model or an optimizer with less state");
}

std::string exact_bytes(size_t bytes) {
  return bytes < 1024 ? format_bytes(bytes) : concat(format_bytes(bytes), " (", bytes, " bytes)");
}

std::string describe(const Value& value) {
  const auto [module, pass] = value.origin;
  if (module == kNoModule && pass == Pass::kForward) return value.label;
  return concat(value.label, module == kNoModule ? "" : " in " + name_of(module).path, " (", pass_name(pass), ")");
}

}  // namespace remat::internal
