#include <remat/python/torch/fusion/rules.h>

#include <remat/python/torch/fusion/argument_reader.h>

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_split.h>

namespace remat::internal {
namespace {

using Input = ArgumentReader::Input;

template <class Function>
void read_unary(ArgumentReader& reader) {
  reader.compute<Function>(reader.input(0));
}

template <size_t kFirst, int kSign>
void read_sum(ArgumentReader& reader) {
  const Input a = reader.input(kFirst);
  const Input b = reader.input(1 - kFirst);
  const double alpha = std::abs(reader.setting(2)) == 1 ? reader.setting(2) : reader.number(2);
  const Add add{0, static_cast<float>(kSign * alpha)};
  reader.compute_as(add.type(), add, a, b);
}

void read_mul(ArgumentReader& reader) {
  const Input a = reader.input_or_mask(0);
  const Input b = reader.input_or_mask(1);
  const auto is_mask = [](const Input& input) { return input.tensor != nullptr && !input.tensor->is_floating_point(); };
  is_mask(a) || is_mask(b) ? reader.compute<MulByMask>(a, b) : reader.compute_as(Mul::type(), Mul{}, a, b);
}

void read_div(ArgumentReader& reader) {
  const Input a = reader.input(0);
  const Input b = reader.input(1);
  if (b.tensor != nullptr) return reader.compute_as(Div::type(), Div{}, a, b);
  reader.compute_as(Mul::type(), Mul{}, a, Input{nullptr, 1 / b.number});
}

void read_pow(ArgumentReader& reader) {
  const Input x = reader.input(0);
  const double exponent = reader.setting(1);
  if (exponent == 1) reader.copy(x);
  if (exponent == 2) reader.compute_as(Mul::type(), Mul{}, x, x);
  if (exponent == 3) reader.compute_in_common_dtype<Cube>(x);
  if (exponent == 0.5) reader.compute<Sqrt>(x);
  if (exponent == -0.5) reader.compute<Rsqrt>(x);
  if (exponent == -1) reader.compute<Reciprocal>(x);
}

template <unsigned kOutcomes>
void read_comparison(ArgumentReader& reader) {
  const Input a = reader.input(0);
  Input b = reader.input(1);
  reader.refuse_unless(a.tensor != nullptr);
  b.number = visit_floating(reader.common_dtype(),
                            [&]<class T>(T /*element*/) { return rounded<T>(static_cast<float>(b.number)); });
  reader.set_dtype(kBool);
  reader.compute_as(Compare::type(), Compare{kOutcomes}, a, b);
}

void read_where(ArgumentReader& reader) {
  const Input mask = reader.mask(0);
  const Input a = reader.input(1);
  const Input b = reader.input(2);
  // Otherwise ATen first makes a copy of one, with strides of its own.
  reader.refuse_unless(a.tensor != nullptr && b.tensor != nullptr && a.tensor->dtype() == b.tensor->dtype());
  reader.pick<IsSet>(a, b, mask);
}

void read_masked_fill(ArgumentReader& reader) {
  const Input x = reader.input(0);
  const Input mask = reader.mask(1);
  reader.set_format(c10::MemoryFormat::Contiguous);
  reader.pick<IsSet>({nullptr, reader.number(2)}, x, mask);
}

void read_relu(ArgumentReader& reader) {
  const Input x = reader.input(0);
  reader.pick<IsPositiveOrNan>(x, {}, x);
}

void read_threshold_backward(ArgumentReader& reader) {
  const Input x = reader.input(1);
  const Input gradient = reader.input(0);
  reader.refuse_unless(reader.setting(2) == 0);
  reader.pick<IsPositiveOrNan>(gradient, {}, x);
}

void read_gelu(ArgumentReader& reader) {
  const std::string_view approximation = reader.argument(1).toStringView();
  if (approximation == "none") read_unary<Gelu>(reader);
  if (approximation == "tanh") read_unary<TanhGelu>(reader);
}

template <class Function>
void read_backward(ArgumentReader& reader) {
  const Input gradient = reader.input(0);
  reader.compute<Function>(gradient, reader.input(1));
}

void read_gelu_backward(ArgumentReader& reader) {
  const std::string_view approximation = reader.argument(2).toStringView();
  if (approximation == "none") read_backward<GeluBackward>(reader);
  if (approximation == "tanh") read_backward<TanhGeluBackward>(reader);
}

template <template <class> class Function>
void read_backward_from_result(ArgumentReader& reader) {
  const Input gradient = reader.input(0);
  reader.compute_in_common_dtype<Function>(gradient, reader.input(1));
}

// To the dtype that it has, unless another is given.
void read_copy(ArgumentReader& reader, const c10::IValue& dtype, const c10::IValue& format) {
  const Input x = reader.input_or_mask(0);
  const std::optional<DType> fused =
      fused_dtype(dtype.isNone() ? reader.argument(0).toTensor().scalar_type() : dtype.toScalarType());
  reader.refuse_unless(fused.has_value());
  reader.set_dtype(fused.value_or(kBool));
  reader.set_format(format.isNone() ? c10::MemoryFormat::Preserve : format.toMemoryFormat());
  reader.copy(x);
}

void read_to_copy(ArgumentReader& reader) {
  const c10::IValue& layout = reader.argument(2);
  const c10::IValue& pins = reader.argument(4);
  reader.refuse_unless((layout.isNone() || layout.toLayout() == c10::kStrided) && (pins.isNone() || !pins.toBool()));
  read_copy(reader, reader.argument(1), reader.argument(6));
}

using Reads = absl::flat_hash_map<std::string, void (*)(ArgumentReader&)>;

Reads elementwise_reads() {
  Reads reads;
  const auto add = [&](absl::string_view ops, Reads::mapped_type read) {
    for (const absl::string_view op : absl::StrSplit(ops, ' ')) reads[concat("aten::", op)] = read;
  };
  const auto add_binary = [&](absl::string_view ops, Reads::mapped_type read) {
    for (const absl::string_view op : absl::StrSplit(ops, ' ')) add(concat(op, ".Tensor ", op, ".Scalar"), read);
  };
  add_binary("add add_", read_sum<0, 1>);
  add_binary("sub sub_", read_sum<0, -1>);
  add_binary("rsub", read_sum<1, -1>);
  add_binary("mul mul_", read_mul);
  add_binary("div div_", read_div);
  add_binary("lt", read_comparison<kLess>);
  add_binary("le", read_comparison<kLess | kEqual>);
  add_binary("gt", read_comparison<kGreater>);
  add_binary("ge", read_comparison<kGreater | kEqual>);
  add_binary("eq", read_comparison<kEqual>);
  add_binary("ne", read_comparison<kLess | kGreater | kUnordered>);
  add("pow.Tensor_Scalar pow_.Scalar", read_pow);
  add("neg neg_", read_unary<Neg>);
  add("abs abs_", read_unary<Abs>);
  add("exp exp_", read_unary<Exp>);
  add("log log_", read_unary<Log>);
  add("erf erf_", read_unary<Erf>);
  add("sqrt sqrt_", read_unary<Sqrt>);
  add("rsqrt rsqrt_", read_unary<Rsqrt>);
  add("reciprocal reciprocal_", read_unary<Reciprocal>);
  add("tanh tanh_", read_unary<Tanh>);
  add("sigmoid sigmoid_", read_unary<Sigmoid>);
  add("silu silu_", read_unary<Silu>);
  add("gelu gelu_", read_gelu);
  add("relu relu_", read_relu);
  add("tanh_backward", read_backward_from_result<TanhBackward>);
  add("sigmoid_backward", read_backward_from_result<SigmoidBackward>);
  add("silu_backward", read_backward<SiluBackward>);
  add("gelu_backward", read_gelu_backward);
  add("threshold_backward", read_threshold_backward);
  add("where.self", read_where);
  add("masked_fill.Scalar masked_fill_.Scalar", read_masked_fill);
  add("_to_copy", read_to_copy);
  add("clone", [](ArgumentReader& reader) { read_copy(reader, {}, reader.argument(1)); });
  add("copy_", [](ArgumentReader& reader) { reader.copy(reader.input_or_mask(1)); });
  return reads;
}

}  // namespace

FusionRule::FusionRule(const c10::FunctionSchema& schema) : is_in_place_(schema.name().ends_with('_')) {
  static const auto* const reads = new Reads(elementwise_reads());
  const std::string name = c10::toString(schema.operator_name());
  if (const auto found = reads->find(name); found != reads->end()) read_elementwise_ = found->second;
  is_composite_ = name == "aten::stack";
  if (name == "aten::cat") read_patchwork_ = read_cat;
  if (name == "aten::slice_backward") read_patchwork_ = read_slice_backward;
  if (name == "aten::select_backward") read_patchwork_ = read_select_backward;
}

std::optional<ElementwiseCall> FusionRule::elementwise(Arguments arguments) const {
  ArgumentReader reader(arguments, is_in_place_);
  read_elementwise_(reader);
  return reader.finish();
}

}  // namespace remat::internal
