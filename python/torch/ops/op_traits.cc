#include <remat/python/torch/ops/op_traits.h>

#include <remat/python/torch/arena/device_arena.h>

#include <absl/container/node_hash_set.h>

#include <algorithm>
#include <mutex>

namespace remat::internal {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view name, Names names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool contains_one_of(std::string_view name, Names parts) {
  return std::any_of(parts.begin(), parts.end(),
                     [&](std::string_view part) { return name.find(part) != std::string_view::npos; });
}

bool is_aten(const c10::FunctionSchema& schema) { return schema.name().starts_with("aten::"); }

std::string_view base_name(const c10::FunctionSchema& schema) {
  return std::string_view(schema.name()).substr(schema.name().rfind(':') + 1);
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType || std::ranges::any_of(type->containedTypes(), holds_tensors);
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_view(const c10::Argument& result) { return result.alias_info() != nullptr && !is_written(result); }

bool is_fresh(const c10::Argument& result) { return result.alias_info() == nullptr && holds_tensors(result.type()); }

Access access_of(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  const std::string_view name = base_name(schema);
  // Batch norm's schemas mostly keep quiet about this.
  if (is_one_of(argument.name(), {"running_mean", "running_var"}) &&
      !contains_one_of(name, {"backward", "no_training", "no_update", "functional"})) {
    return Access::kStatistics;
  }
  if (!is_written(argument)) {
    const bool is_a_model = argument.name() == "self" && (name.ends_with("_like") || name.starts_with("new_"));
    return is_a_model || argument.name() == "the_template" ? Access::kShape : Access::kRead;
  }
  const bool fills = argument.is_out()
                         ? is_one_of(name, {"mm", "addmm", "bmm", "baddbmm"})
                         : is_one_of(name, {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"});
  return fills ? Access::kOverwrite : Access::kUpdate;
}

OpTraits::Repeats repeats_of(const c10::OperatorHandle& op, size_t written_count) {
  const std::string_view name = base_name(op.schema());
  // Updates of many tensors at once are not worth their copies. cuDNN's RNN keeps a generator of its own.
  if (written_count > 1 || op.hasTag(at::Tag::nondeterministic_bitwise) ||
      contains_one_of(name, {"backward", "foreach", "resize", "cudnn_rnn", "dropout_state", "lstsq", "ctc_loss",
                             "embedding_bag", "max_unpool", "histogram"})) {
    return OpTraits::Repeats::kNever;
  }
  // They sum with atomics, or let threads race for one element.
  const bool races = contains_one_of(name, {"index_add", "index_reduce", "index_put", "index_copy", "put_accumulate",
                                            "segment_reduce", "cumsum", "cumprod", "nll_loss2d"}) ||
                     name.starts_with("scatter") ||
                     is_one_of(name, {"put", "put_", "bincount", "histc", "kthvalue", "median", "nanmedian", "mode"});
  return races ? OpTraits::Repeats::kIfDeterministic : OpTraits::Repeats::kAlways;
}

Arithmetic arithmetic_of(std::string_view name) {
  if (is_one_of(name, {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"})) return Arithmetic::kProduct;
  if (name.starts_with("_scaled_dot_product")) return Arithmetic::kAttention;
  return name == "convolution" ? Arithmetic::kConvolution : Arithmetic::kSlight;
}

}  // namespace

bool needs_watching(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const bool takes_tensors = std::ranges::any_of(schema.arguments(), holds_tensors, &c10::Argument::type);
  if (!is_aten(schema)) return takes_tensors;
  const std::string_view name = base_name(schema);
  // Autograd stores a gradient by detaching it.
  if (name == "detach" || name.starts_with("resize")) return true;
  if (op.hasTag(at::Tag::inplace_view) || std::ranges::any_of(schema.returns(), is_view)) return false;
  if (is_one_of(name,
                {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size", "is_set_to",
                 "_has_same_storage_numel", "_fused_sdp_choice", "_efficientzerotensor", "dense_dim", "sparse_dim"})) {
    return false;
  }
  using Key = c10::DispatchKey;
  const auto has_kernel = [&](Key key) { return op.hasKernelForDispatchKey(key); };
  const bool has_own_kernel = std::ranges::any_of(
      std::array{Key::CPU, Key::CUDA, Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional},
      has_kernel);
  return (has_own_kernel || !has_kernel(Key::CompositeImplicitAutograd)) &&
         (takes_tensors || std::ranges::any_of(schema.returns(), is_fresh));
}

OpTraits::OpTraits(const c10::OperatorHandle& op) : name(lasting_name(base_name(op.schema()))) {
  const c10::FunctionSchema& schema = op.schema();
  if (!is_aten(schema)) {
    why_opaque = "tensors that custom ops have used";
    return;
  }
  if (is_one_of(name, {"record_stream", "_lazy_clone", "_cudnn_rnn_flatten_weight"})) why_opaque = kBehindPointer;
  for (const c10::Argument& argument : schema.arguments()) {
    const auto position = static_cast<int>(access.size());
    access.push_back(access_of(schema, argument));
    if (argument.name() == "device") device = position;
    if (argument.name() == "generator") generator = position;
    if (argument.name() == "training") training = position;
    if (argument.name() == "transposed") transposed = position;
  }
  const auto is_update = [](Access each) { return writes(each) && each != Access::kStatistics; };
  repeats = repeats_of(op, static_cast<size_t>(std::ranges::count_if(access, is_update)));
  arithmetic = arithmetic_of(name);
  is_random = op.hasTag(at::Tag::nondeterministic_seeded) || generator >= 0;
  has_results = std::ranges::any_of(schema.returns(), is_fresh);
  has_foreseeable_results = !op.hasTag(at::Tag::dynamic_output_shape);
  leaves_results_blank =
      has_results && (std::string_view(name).starts_with("empty") || std::string_view(name).starts_with("new_empty"));
}

const char* lasting_name(std::string_view name) {
  static auto* const names = new absl::node_hash_set<std::string>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return names->emplace(name).first->c_str();
}

}  // namespace remat::internal
