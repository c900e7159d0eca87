// What an OutOfMemory error says of the memory that cannot be evicted: the largest holders by reason and by module, and
// what would shrink them.
#include <remat/runtime/account/labels.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>

#include <algorithm>
#include <map>

namespace remat::internal {
namespace {

struct Held {
  size_t bytes = 0;
  size_t tensors = 0;
};

const char* reason_text(Shortage::Reason reason, const Label& label) {
  if (reason == Shortage::Reason::kNoLineage) return label.name;
  if (reason == Shortage::Reason::kRetained) return "released inputs that live tensors are recomputed from";
  return reason == Shortage::Reason::kInUse ? "operands in use" : "tensors whose recomputation would not fit";
}

template <class Key, class Name>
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

// "conv2d in layer1.0.conv1 (forward)".
std::string describe(const Label& label) {
  const auto [module, pass] = label.origin;
  if (module == kNoModule && pass == Pass::kForward) return label.name;
  return concat(label.name, module == kNoModule ? "" : " in " + name_of(module).path, " (", pass_name(pass), ")");
}

}  // namespace

std::vector<HeldBytes> Labels::by_reason(const std::vector<const Value*>& values) const {
  std::map<std::string_view, uint64_t> bytes;
  for (const Value* value : values) {
    if (value->is_evictable()) continue;
    bytes[reason_text(value->is_retained() ? Shortage::Reason::kRetained : Shortage::Reason::kNoLineage,
                      labels_[*value])] += value->bytes;
  }
  std::vector<HeldBytes> held;
  for (const auto& [reason, total] : bytes) held.push_back({std::string(reason), total});
  std::stable_sort(held.begin(), held.end(), [](const HeldBytes& a, const HeldBytes& b) { return a.bytes > b.bytes; });
  return held;
}

void Labels::on_shortage(Shortage& shortage) {
  if (shortage.purpose != nullptr) shortage.purpose_name = describe(labels_[*shortage.purpose]);
  std::map<std::string, Held> by_reason;
  std::map<ModuleId, Held> by_module;
  std::map<std::string_view, size_t> by_cause;
  size_t model_bytes = 0;  // weights, gradients and optimizer state
  size_t op_bytes = shortage.requested_bytes;
  for (const auto& [value, reason] : shortage.holders) {
    const Label& label = labels_[*value];
    for (Held* held : {&by_reason[reason_text(reason, label)], &by_module[label.origin.module]}) {
      held->bytes += value->bytes;
      ++held->tensors;
    }
    if (label.kind < MemoryKind::kActivations) model_bytes += value->bytes;
    if (reason == Shortage::Reason::kInUse) op_bytes += value->bytes;
    if (label.cause != nullptr && !value->is_evictable()) by_cause[label.cause] += value->bytes;
  }

  std::string& text = shortage.holders_text;
  if (shortage.held_bytes > 0) text += ", held by: " + list_largest(by_reason, std::identity());
  if (by_module.size() > by_module.count(kNoModule)) {
    text += ".\nThe largest holders by module: " + list_largest(by_module, [](auto id) { return name_of(id).path; });
  }

  const size_t wanted_bytes = shortage.held_bytes + shortage.requested_bytes;
  const auto cause = std::ranges::max_element(by_cause, {}, &std::pair<const std::string_view, size_t>::second);
  shortage.remedy = "Raise the budget, or use a smaller batch or smaller inputs";
  if (cause != by_cause.end() && 4 * cause->second >= shortage.held_bytes) {
    const size_t stop = cause->first.rfind(". ");
    shortage.cause = concat(format_bytes(cause->second), " must stay because ", cause->first.substr(0, stop));
    shortage.remedy = cause->first.substr(stop + 2);
    shortage.has_own_remedy = true;
  } else if (2 * model_bytes > shortage.held_bytes && model_bytes >= shortage.requested_bytes) {
    shortage.cause =
        concat("weights, gradients and optimizer state take ", format_bytes(model_bytes), " so far, at any batch size");
    shortage.remedy = "Raise the budget, or train fewer parameters";
  } else if (shortage.purpose != nullptr && 2 * op_bytes > wanted_bytes) {
    shortage.cause = concat(shortage.purpose_name, " needs ", format_bytes(op_bytes), " at once");
  } else {
    for (const auto& [reason, held] : by_reason) {
      if (2 * held.bytes > wanted_bytes) shortage.cause = concat("most of the budget is held by ", reason);
    }
  }
}

}  // namespace remat::internal
