#include <remat/python/torch/ops/parts.h>

#include <remat/python/torch/arena/device_arena.h>

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>

namespace remat::internal {
namespace {

// Lists that are left out are empty, and stay so.
bool has_positions(const c10::IValue& argument, size_t count) {
  return argument.isList() && argument.toListRef().size() == count;
}

size_t bytes_at(std::span<const c10::IValue> arguments, size_t count, size_t position) {
  size_t bytes = 0;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensorList() || !has_positions(argument, count)) continue;
    const at::Tensor& tensor = argument.toListRef()[position].toTensor();
    if (tensor.defined()) bytes += static_cast<size_t>(tensor.numel()) * tensor.itemsize();
  }
  return bytes;
}

c10::IValue part_of(const c10::IValue& argument, bool is_table, size_t count, size_t first, size_t end) {
  if (is_table && argument.isTensor())
    return argument.toTensor().slice(0, static_cast<int64_t>(first), static_cast<int64_t>(end));
  if (!has_positions(argument, count)) return argument;
  const c10::impl::GenericList part(argument.toList().elementType());
  for (size_t position = first; position < end; ++position) part.push_back(argument.toListRef()[position]);
  return part;
}

}  // namespace

bool can_go_in_parts(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  constexpr std::array kStarts{"aten::_foreach_", "aten::_amp_foreach_", "aten::_fused_adam", "aten::_fused_adagrad",
                               "aten::_fused_sgd"};
  const auto is_tensors = [](const c10::Argument& each) { return *each.type() == *c10::ListType::ofTensors(); };
  return std::ranges::any_of(kStarts, [&](const char* start) { return name.starts_with(start); }) &&
         is_tensors(schema.arguments()[0]) && std::ranges::all_of(schema.returns(), is_tensors);
}

torch::jit::Stack run_in_parts(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments, RunOp run) {
  const c10::ArrayRef<c10::IValue> tensors = arguments[0].toListRef();
  const size_t count = tensors.size();
  const DeviceArena* arena =
      count > 1 && tensors[0].toTensor().defined() ? DeviceArena::find(tensors[0].toTensor().device()) : nullptr;
  const size_t most_bytes = arena == nullptr ? 0 : arena->part_bytes();
  // PyTorch has the words for lists of unequal lengths.
  const auto is_uneven = [&](const c10::IValue& each) {
    return each.isList() && !each.toListRef().empty() && !has_positions(each, count);
  };
  if (most_bytes == 0 || std::ranges::any_of(arguments, is_uneven)) return run(arguments);

  torch::jit::Stack whole;
  for (size_t first = 0, end = 0; first < count; first = end) {
    for (size_t bytes = bytes_at(arguments, count, end++); end < count; ++end) {
      bytes += bytes_at(arguments, count, end);
      if (bytes > most_bytes) break;
    }
    torch::jit::Stack part;
    for (size_t slot = 0; slot < arguments.size(); ++slot)
      part.push_back(part_of(arguments[slot], schema.arguments()[slot].name() == "scalars", count, first, end));
    const torch::jit::Stack returned = run(part);
    for (size_t i = 0; first > 0 && i < returned.size(); ++i) whole[i].toList().append(returned[i].toList());
    if (first == 0) whole = returned;
  }
  return whole;
}

}  // namespace remat::internal
