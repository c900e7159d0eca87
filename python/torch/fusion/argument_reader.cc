#include <remat/python/torch/fusion/argument_reader.h>

#include <remat/python/torch/parts/aten_split_op.h>
#include <remat/python/torch/storage/managed_storage.h>

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <absl/container/flat_hash_map.h>

namespace remat::internal {
namespace {

// Python's numbers reach ATen as tensors on the CPU.
bool is_number(const c10::IValue& argument) {
  return !argument.isTensor() || argument.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

std::optional<double> real_number_in(const c10::IValue& argument) {
  const auto exactly = [](int64_t integer) {
    constexpr int64_t kExact = int64_t{1} << std::numeric_limits<double>::digits;
    return -kExact < integer && integer < kExact ? std::optional(static_cast<double>(integer)) : std::nullopt;
  };
  if (argument.isDouble()) return argument.toDouble();
  if (argument.isInt()) return exactly(argument.toInt());
  if (!argument.isTensor()) return std::nullopt;
  const at::Tensor& tensor = argument.toTensor();
  if (!tensor.is_cpu() || ManagedStorage::of(tensor.storage().unsafeGetStorageImpl()) != nullptr) return std::nullopt;
  if (tensor.scalar_type() == c10::kDouble) return *tensor.const_data_ptr<double>();
  return tensor.scalar_type() == c10::kLong ? exactly(*tensor.const_data_ptr<int64_t>()) : std::nullopt;
}

// Some ops raise an error for one that is not.
bool is_in_range(double number, DType dtype) {
  const double largest = dtype == kFloat16    ? static_cast<double>(std::numeric_limits<c10::Half>::max())
                         : dtype == kBFloat16 ? static_cast<double>(std::numeric_limits<c10::BFloat16>::max())
                                              : std::numeric_limits<float>::max();
  return std::isinf(number) || std::abs(number) <= largest;
}

Spec with_strides(const Dims& sizes, DType dtype, c10::IntArrayRef strides) {
  Spec spec{dtype, sizes, sizes};
  std::ranges::copy(strides, spec.strides.begin());
  return spec;
}

// ATen's own iterator chooses them, for a result that has no bytes.
Spec ask_iterator(std::span<const at::Tensor* const> inputs, const Dims& sizes, DType dtype) {
  const PlainAten plain;
  static const auto* const number = new at::TensorBase(at::detail::empty_meta({}, c10::kDouble));
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false)
      .check_all_same_dtype(false)
      .check_all_same_device(false)
      .declare_static_dtype_and_device(scalar_type_of(dtype), c10::kMeta)
      .add_owned_output(at::TensorBase());
  for (const at::Tensor* input : inputs) config.add_borrowed_const_input(input != nullptr ? *input : *number);
  return with_strides(sizes, dtype, config.build().output().strides());
}

// The iterator takes a microsecond, and a model asks it few questions. The op lock guards the answers.
Spec as_iterator_would(std::span<const at::Tensor* const> inputs, const Dims& sizes, DType dtype) {
  constexpr size_t kMostAnswers = 4096;
  using Question = absl::InlinedVector<int64_t, 32>;
  static auto* const answers = new absl::flat_hash_map<Question, Spec>;
  Question question{static_cast<int64_t>(dtype)};
  for (const at::Tensor* input : inputs) {
    question.push_back(input != nullptr ? input->dim() : 0);
    if (input == nullptr) continue;
    question.insert(question.end(), input->sizes().begin(), input->sizes().end());
    question.insert(question.end(), input->strides().begin(), input->strides().end());
  }
  if (const auto found = answers->find(question); found != answers->end()) return found->second;
  if (answers->size() == kMostAnswers) answers->clear();
  return answers->emplace(question, ask_iterator(inputs, sizes, dtype)).first->second;
}

}  // namespace

std::optional<Spec> spec_in_format(const Dims& sizes, DType dtype, c10::MemoryFormat format) {
  if (format == c10::MemoryFormat::Contiguous) return contiguous_spec(sizes, dtype);
  if (format == c10::MemoryFormat::ChannelsLast && sizes.size() == 4) return channels_last_spec(sizes, dtype);
  return std::nullopt;
}

ArgumentReader::Input ArgumentReader::input(size_t slot) {
  const Input read = input_or_mask(slot);
  refuse_unless(read.tensor == nullptr || read.tensor->is_floating_point());
  return read;
}

ArgumentReader::Input ArgumentReader::input_or_mask(size_t slot) {
  if (is_number(arguments_[slot])) return {iterated_.emplace_back(nullptr), number(slot)};
  const at::Tensor& tensor = arguments_[slot].toTensor();
  const DType dtype = fused_dtype(tensor.scalar_type()).value_or(kBool);
  if (dtype != kBool && tensor.dim() > 0) common_dtype_ = promote_types(common_dtype_.value_or(dtype), dtype);
  return {iterated_.emplace_back(&tensor)};
}

ArgumentReader::Input ArgumentReader::mask(size_t slot) {
  const Input read = input_or_mask(slot);
  refuse_unless(read.tensor != nullptr && read.tensor->scalar_type() == c10::kBool);
  return read;
}

double ArgumentReader::number(size_t slot) {
  call_.number_slots |= 1U << slot;
  return setting(slot);
}

double ArgumentReader::setting(size_t slot) {
  const std::optional<double> number = is_number(arguments_[slot]) ? real_number_in(arguments_[slot]) : std::nullopt;
  const bool is_usable = number && is_in_range(*number, common_dtype());
  refuse_unless(is_usable);
  return is_usable ? *number : 1;
}

void ArgumentReader::describe(std::shared_ptr<AtenStep> step, std::initializer_list<Input> inputs) {
  for (const Input& input : inputs) {
    refuse_unless(is_in_range(input.number, common_dtype()));
    if (is_fusible_) step->own_formula.numbers.at(call_.operands.size()) = static_cast<float>(input.number);
    call_.operands.push_back(input.tensor);
  }
  call_.step = std::move(step);
}

std::optional<Spec> ArgumentReader::lay_out_result(DType dtype) const {
  std::optional<Dims> sizes = Dims();
  for (const at::Tensor* tensor : iterated_) {
    if (tensor == nullptr) continue;
    const std::optional<Spec> spec = spec_of(*tensor);
    // ATen would first round a tensor with no dimensions to the type of the others.
    if (!spec || promote_types(spec->dtype, common_dtype()) != common_dtype()) return std::nullopt;
    sizes = broadcast_sizes(*sizes, spec->sizes);
    if (!sizes) return std::nullopt;
  }
  const at::Tensor& first = arguments_[0].toTensor();
  if (is_in_place_) {
    const std::optional<Spec> target = spec_of(first);
    const bool takes_it =
        target && is_floating_point(target->dtype) && broadcast_sizes(*sizes, target->sizes) == target->sizes;
    return takes_it ? target : std::nullopt;
  }
  if (!format_) return as_iterator_would(iterated_, *sizes, dtype);
  if (format_ != c10::MemoryFormat::Preserve) return spec_in_format(*sizes, dtype, *format_);
  if (first.is_non_overlapping_and_dense()) return with_strides(*sizes, dtype, first.strides());
  return with_strides(*sizes, dtype, at::infer_dense_strides(first.sizes(), first.strides()));
}

std::optional<ElementwiseCall> ArgumentReader::finish() {
  if (!is_fusible_ || call_.step == nullptr) return std::nullopt;
  // A copy may have only a mask to read. Any other op would then have the default dtype, or none that is floating.
  if (!common_dtype_ && (call_.step->kind != AtenStep::Kind::kCopies || call_.operands[0] == nullptr))
    return std::nullopt;
  const std::optional<Spec> result = lay_out_result(dtype_.value_or(common_dtype()));
  if (!result) return std::nullopt;
  call_.result = *result;
  return std::move(call_);
}

}  // namespace remat::internal
