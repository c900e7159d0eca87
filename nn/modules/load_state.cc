// Every check comes before the first write. A file's weights are read in pieces, so the host never holds them all.
#include <remat/nn/modules/load_state.h>

#include <remat/ops/common.h>
#include <remat/runtime/tensor/transfer.h>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_join.h>

namespace remat {
namespace internal {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 21U;
// This much is read before the first write, so a small model changes wholly or not at all even if the disk fails.
constexpr size_t kReadAheadBytes = size_t{64} << 20U;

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
  Tensor target;
  Tensor held{};                   // the values, once they are on the host with the target's dtype and layout
  std::function<Tensor()> read{};  // until then

  size_t begin() const { return static_cast<size_t>(spec_of(target).offset) * element_size(target.dtype()); }
  size_t end() const { return begin() + target.nbytes(); }
  Tensor values() const { return held.defined() ? held : laid_out(read().view(target.sizes())); }
  Tensor laid_out(const Tensor& values) const { return with_spec(values, dense_like(spec_of(target), target.dtype())); }

  // None if they are those of a dry run.
  std::optional<std::string> bytes_between(size_t first, size_t last) const {
    const Tensor source = values();
    if (!storage_of(source).has_values()) return std::nullopt;
    const Spec& spec = spec_of(source);
    Spec stretch = contiguous_spec(static_cast<int64_t>((last - first) / element_size(spec.dtype)), spec.dtype);
    stretch.offset = spec.offset + static_cast<int64_t>((first - begin()) / element_size(spec.dtype));
    std::string bytes(last - first, '\0');
    download(alias(source, stretch), bytes.data());
    return bytes;
  }
};

// A piece is a run of rows, which must be one stretch both in the file and in the target.
void add_pieces(const std::string& name, const Tensor& target, const WeightSource& source,
                std::vector<Overwrite>& writes) {
  if (target.numel() == 0) return;
  const Tensor rows = target.is_contiguous() ? target.detach().view(-1) : target.detach();
  const int64_t count = rows.size(0);
  const int64_t row_elements = rows.numel() / count;
  const int64_t step = rows.stride(0) == row_elements ? std::max<int64_t>(kPieceElements / row_elements, 1) : count;
  for (int64_t first = 0; first < count; first += step) {
    const Tensor piece = rows.slice(0, first, first + step);
    writes.push_back({name, piece, {}, [&source, begin = first * row_elements, elements = piece.numel()] {
                        return source.read(begin, elements);
                      }});
  }
}

std::vector<Overwrite> writes_for(const NamedTensors& targets, const WeightSources& sources) {
  std::vector<Overwrite> writes;
  for (const auto& [name, target] : targets) {
    require(spec_of(target).is_dense(), "cannot load into ", name, ", which is a strided view");
    const WeightSource& source = sources[name];
    if (source.read == nullptr) {
      Overwrite& write = writes.emplace_back(Overwrite{name, target});
      const Tensor on_host = source.tensor.to(kCPU);
      write.held = write.laid_out(on_host.dim() == target.dim() ? on_host : on_host[0]);
    } else {
      add_pieces(name, target, source, writes);
    }
  }
  return writes;
}

// `later` does not begin before `earlier`.
bool agree(const Overwrite& earlier, const Overwrite& later) {
  const size_t end = std::min(earlier.end(), later.end());
  if (later.begin() >= end) return true;
  const std::optional<std::string> first = earlier.bytes_between(later.begin(), end);
  const std::optional<std::string> second = later.bytes_between(later.begin(), end);
  return !first || !second || first == second;
}

// Tied tensors, and views of one tensor, must be given the same values wherever they overlap.
void require_agreement(const std::vector<Overwrite>& all) {
  absl::flat_hash_map<const Storage*, size_t> positions;
  std::vector<std::vector<const Overwrite*>> by_storage;
  for (const Overwrite& write : all) {
    const auto [position, is_new] = positions.emplace(&storage_of(write.target), by_storage.size());
    if (is_new) by_storage.emplace_back();
    by_storage[position->second].push_back(&write);
  }
  for (std::vector<const Overwrite*>& writes : by_storage) {
    std::ranges::stable_sort(writes, {}, &Overwrite::begin);
    // The earlier ones agree with each other, so the one that reaches furthest speaks for them all.
    const Overwrite* furthest = writes[0];
    for (const Overwrite* write : std::span(writes).subspan(1)) {
      require(agree(*furthest, *write), furthest->name, " and ", write->name,
              " share their elements in the model, but are given different values; leave one of them out");
      if (write->end() > furthest->end()) furthest = write;
    }
  }
}

void carry_out(const std::vector<Overwrite>& writes) {
  Tensors targets, values, later_targets;
  std::vector<const Overwrite*> later;
  size_t held_bytes = 0;
  for (const Overwrite& write : writes) {
    if (write.held.defined() || held_bytes < kReadAheadBytes) {
      targets.push_back(write.target);
      values.push_back(write.values());
      held_bytes += write.target.nbytes();
    } else {
      later.push_back(&write);
      later_targets.push_back(write.target);
    }
  }
  make_overwritable(later_targets);
  overwrite_all(targets, values);
  // That leaves room on the host for each later piece.
  values.clear();
  try {
    for (const Overwrite* write : later) overwrite_all({write->target}, {write->values()});
  } catch (const Error& error) {
    fail(error.what(), "; the model now has only some of the new weights");
  }
}

// Old PyTorch files hold a scalar as a list of one.
bool has_shape_for(const WeightSource& source, const Tensor& target) {
  return source.sizes() == target.sizes() || (target.dim() == 0 && source.sizes() == Dims{1});
}

}  // namespace

LoadReport load_state(const nn::Module& module, const WeightSources& sources, const LoadOptions& options,
                      const std::set<std::string>& left_out) {
  const NamedTensors own = module.state_dict();
  LoadReport report;
  std::vector<std::string> wrong_shapes;
  NamedTensors fitting;
  absl::flat_hash_set<const TensorImpl*> named;
  for (const auto& [name, source] : sources) {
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
  for (const NamedSlot& slot : slots_of(module)) {
    const bool is_needed =
        slot.tensor.defined() && slot.kind != TensorSlot::Kind::kOptionalBuffer && !left_out.contains(slot.name);
    if (is_needed && !named.contains(&impl_of(slot.tensor))) report.missing_keys.push_back(slot.name);
  }
  const std::string faults = list_of("missing keys", report.missing_keys) +
                             list_of("unexpected keys", report.unexpected_keys) + list_of("wrong shapes", wrong_shapes);
  require(faults.empty() || !options.strict, "the weights do not fit the model", faults);

  const NoGradGuard no_grad;
  const std::vector<Overwrite> writes = writes_for(fitting, sources);
  require_agreement(writes);
  carry_out(writes);
  return report;
}

}  // namespace internal

LoadReport nn::Module::load_state_dict(const NamedTensors& state, const LoadOptions& options) {
  internal::WeightSources sources;
  for (const auto& [name, tensor] : state) sources.insert(name, {{}, tensor});
  return internal::load_state(*this, sources, options);
}

}  // namespace remat
