// Module::load_state_dict: every check comes before the first write.
#include <remat/nn/modules/module.h>
#include <remat/ops/common.h>
#include <remat/runtime/tensor/transfer.h>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_join.h>

namespace remat::nn {
namespace {

using namespace internal;

std::string list_of(const char* heading, std::vector<std::string> keys) {
  constexpr size_t kListed = 5;
  if (keys.empty()) return "";
  const size_t unlisted = keys.size() - std::min(keys.size(), kListed);
  keys.resize(keys.size() - unlisted);
  return concat("; ", heading, ": ", absl::StrJoin(keys, ", "), unlisted > 0 ? concat(" and ", unlisted, " more") : "");
}

// New values for a stretch of a storage's bytes.
struct Overwrite {
  std::string name;
  Tensor source;  // with the target's dtype and layout
  size_t begin;

  size_t end() const { return begin + source.nbytes(); }
  std::string bytes_between(size_t first, size_t last) const {
    const Spec& spec = spec_of(source);
    Spec stretch = contiguous_spec(static_cast<int64_t>((last - first) / element_size(spec.dtype)), spec.dtype);
    stretch.offset = spec.offset + static_cast<int64_t>((first - begin) / element_size(spec.dtype));
    std::string bytes(last - first, '\0');
    download(alias(source, stretch), bytes.data());
    return bytes;
  }
};

// `later` does not begin before `earlier`.
bool agree(const Overwrite& earlier, const Overwrite& later) {
  const size_t end = std::min(earlier.end(), later.end());
  if (later.begin >= end || !storage_of(earlier.source).has_values() || !storage_of(later.source).has_values())
    return true;
  return earlier.bytes_between(later.begin, end) == later.bytes_between(later.begin, end);
}

// Tied tensors, and views of one tensor, must be given the same values wherever they overlap.
void require_agreement(const NamedTensors& targets, const Tensors& sources) {
  absl::flat_hash_map<const Storage*, size_t> positions;
  std::vector<std::vector<Overwrite>> by_storage;
  auto source = sources.begin();
  for (const auto& [name, target] : targets) {
    const auto [position, is_new] = positions.emplace(&storage_of(target), by_storage.size());
    if (is_new) by_storage.emplace_back();
    const size_t begin = static_cast<size_t>(spec_of(target).offset) * element_size(target.dtype());
    by_storage[position->second].push_back({name, *source++, begin});
  }
  for (std::vector<Overwrite>& writes : by_storage) {
    std::stable_sort(writes.begin(), writes.end(), [](const auto& a, const auto& b) { return a.begin < b.begin; });
    // The earlier ones agree with each other, so the one that reaches furthest speaks for them all.
    const Overwrite* furthest = writes.data();
    for (const Overwrite& write : std::span(writes).subspan(1)) {
      require(agree(*furthest, write), furthest->name, " and ", write.name,
              " share their elements in the model, but are given different values; leave one of them out");
      if (write.end() > furthest->end()) furthest = &write;
    }
  }
}

// Old PyTorch files hold a scalar as a list of one.
bool has_shape_for(const Tensor& source, const Tensor& target) {
  return source.sizes() == target.sizes() || (target.dim() == 0 && source.dim() == 1 && source.numel() == 1);
}

}  // namespace

LoadReport Module::load_state_dict(const NamedTensors& state, const LoadOptions& options) {
  const NamedTensors own = state_dict();
  LoadReport report;
  std::vector<std::string> wrong_shapes;
  NamedTensors fitting;
  absl::flat_hash_set<const TensorImpl*> named;
  for (const auto& [name, source] : state) {
    if (!own.contains(name)) {
      report.unexpected_keys.push_back(name);
      continue;
    }
    named.insert(&impl_of(own[name]));
    if (has_shape_for(source, own[name])) {
      fitting.insert(name, own[name]);
    } else {
      report.mismatched_keys.push_back(name);
      wrong_shapes.push_back(concat(name, " has shape ", source.sizes(), ", but the model's has ", own[name].sizes()));
    }
  }
  for (const NamedSlot& slot : slots_of(*this)) {
    const bool is_needed = slot.tensor.defined() && slot.kind != TensorSlot::Kind::kOptionalBuffer;
    if (is_needed && !named.contains(&impl_of(slot.tensor))) report.missing_keys.push_back(slot.name);
  }
  const std::string faults = list_of("missing keys", report.missing_keys) +
                             list_of("unexpected keys", report.unexpected_keys) + list_of("wrong shapes", wrong_shapes);
  require(faults.empty() || !options.strict, "the weights do not fit the model", faults);

  const NoGradGuard no_grad;
  Tensors sources;
  for (const auto& [name, target] : fitting) {
    require(spec_of(target).is_dense(), "cannot load into ", name, ", which is a strided view");
    const Tensor source = state[name].to(kCPU);
    sources.push_back(
        with_spec(source.dim() == target.dim() ? source : source[0], dense_like(spec_of(target), target.dtype())));
  }
  require_agreement(fitting, sources);
  overwrite_all(fitting.values(), sources);
  return report;
}

}  // namespace remat::nn
