// silu(gate) * up in one pass each way. It rounds wherever the two separate ops would, so it gives their bits.
#include <remat/ops/common.h>
#include <remat/ops/elementwise/silu.h>
#include <remat/ops/kernel/launch.h>

namespace remat {
namespace internal {
namespace {

// A call takes N elements of tensors that share one dense layout.
template <class T, int N, bool kBackward>
struct SwigluKernel {
  const T* gate;
  const T* up;
  const T* grad;
  T* result;  // going backward, the gate's gradient
  T* up_grad;

  REMAT_KERNEL static float rounded(float value) { return widen(narrow<T>(value)); }

  REMAT_KERNEL void operator()(int64_t index) const {
    const int64_t at = index * N;
    Floats<N> gates = load_floats<N>(gate + at);
    Floats<N> ups = load_floats<N>(up + at);
    const Floats<N> grads = kBackward ? load_floats<N>(grad + at) : Floats<N>{};
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) {
      const float activation = rounded(silu_of(gates[i]));
      gates[i] = kBackward ? silu_gradient(rounded(grads[i] * ups[i]), gates[i]) : activation * ups[i];
      ups[i] = grads[i] * activation;
    }
    store_floats(result + at, gates);
    if constexpr (kBackward) store_floats(up_grad + at, ups);
  }
};

// Its inputs are the gate, `up`, and going backward the result's gradient.
template <bool kBackward>
class Swiglu final : public Op {
 public:
  const char* name() const override { return kBackward ? "swiglu_backward" : "swiglu"; }
  Specs outputs(std::span<const Spec> inputs) const override {
    return Specs(kBackward ? 2 : 1, dense_like(inputs[0], inputs[0].dtype));
  }
  void run(const Launch& launch) const override {
    const int64_t count = launch.outputs[0]->numel();
    visit_channel_packs(launch.outputs[0]->dtype, count, [&](auto kind) {
      using T = typename decltype(kind)::Element;
      constexpr int kWidth = decltype(kind)::kWidth;
      for_each_index(launch, count / kWidth, kWidth,
                     SwigluKernel<T, kWidth, kBackward>{launch.inputs[0].as<T>(), launch.inputs[1].as<T>(),
                                                        launch.inputs.back().as<T>(), launch.outputs[0].as<T>(),
                                                        launch.outputs.back().as<T>()});
    });
  }
};

}  // namespace
}  // namespace internal

using namespace internal;

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  require_same_device("swiglu", {gate, up});
  if (gate.sizes() != up.sizes() || gate.dtype() != up.dtype() || !gate.is_floating_point()) return silu(gate) * up;
  const Spec layout = dense_like(spec_of(gate), gate.dtype());
  const Tensors operands{with_spec(gate, layout), with_spec(up, layout)};
  Tensor result = execute(std::make_shared<Swiglu<false>>(), operands)[0];
  if (!wants_gradient(operands)) return result;
  attach_gradient(result, "swiglu", operands, operands, [layout](const Backward& b) {
    const Results grads =
        execute(std::make_shared<Swiglu<true>>(), {b.saved[0], b.saved[1], with_spec(b.grad, layout)});
    return Tensors(grads.begin(), grads.end());
  });
  return result;
}

}  // namespace remat
