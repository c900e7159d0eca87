// out = f(inputs...), elementwise, over any strides and with broadcasting.
#pragma once

#include <remat/ops/kernel/launch.h>

namespace remat::internal {

// An input of a map: a tensor, or one number for all elements.
struct MapInput {
  Operand tensor;
  Scalar scalar = 0;
};

// The output's dimensions in memory order, merged wherever all N operands allow. Operand 0 is the output.
template <int N>
struct MapLayout {
  int rank = 0;
  Array<int64_t, Dims::kCapacity> sizes{};
  Array<Array<int64_t, N>, Dims::kCapacity> strides{};

  MapLayout(const Spec& out, const Array<MapInput, N - 1>& inputs) {
    Array<Dims, N> all{out.strides};
    for (int k = 1; k < N; ++k) {
      all[k] = inputs[k - 1].tensor ? broadcast_to(*inputs[k - 1].tensor.spec, out.sizes).strides : out.strides;
    }
    for (const int64_t signed_dim : memory_order(out)) {
      const auto dim = static_cast<size_t>(signed_dim);
      if (out.sizes[dim] == 1) continue;
      bool merges = rank > 0;
      for (int k = 0; k < N && merges; ++k) merges = strides[rank - 1][k] == all[k][dim] * out.sizes[dim];
      if (!merges) sizes[rank++] = 1;
      sizes[rank - 1] *= out.sizes[dim];
      for (int k = 0; k < N; ++k) strides[rank - 1][k] = all[k][dim];
    }
    if (rank == 0) sizes[rank++] = 1;
  }

  bool is_flat() const {
    return rank == 1 && std::all_of(strides[0].items, strides[0].items + N, [](int64_t step) { return step == 1; });
  }
};

template <class Out, class In, int N, class Function>
struct MapOperands {
  Out* out;
  Array<const In*, N> inputs;  // null for a scalar
  Array<Compute<In>, N> scalars;
  Function function;

  REMAT_KERNEL Out apply(const Array<Compute<In>, N>& values) const {
    if constexpr (N == 1) {
      return narrow<Out>(function(values[0]));
    } else {
      return narrow<Out>(function(values[0], values[1]));
    }
  }

  // offsets[0] is the output's.
  REMAT_KERNEL void apply_at(const Array<int64_t, N + 1>& offsets) const {
    Array<Compute<In>, N> values;
    REMAT_UNROLL
    for (int k = 0; k < N; ++k) values[k] = inputs[k] != nullptr ? widen(inputs[k][offsets[k + 1]]) : scalars[k];
    out[offsets[0]] = apply(values);
  }
};

template <class Out, class In, int N, class Function>
struct FlatMap {
  static constexpr int kWidth = sizeof(Out) > sizeof(In) ? kPackWidth<Out> : kPackWidth<In>;
  MapOperands<Out, In, N, Function> operands;
  int64_t count;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const int64_t first = pack * kWidth;
    if (first + kWidth > count) return finish_tail(first);
    Array<Pack<In, kWidth>, N> loaded{};
    REMAT_UNROLL
    for (int k = 0; k < N; ++k) {
      if (operands.inputs[k] != nullptr) loaded[k] = load_pack<kWidth>(operands.inputs[k] + first);
    }
    Pack<Out, kWidth> result;
    REMAT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      Array<Compute<In>, N> values;
      REMAT_UNROLL
      for (int k = 0; k < N; ++k) {
        values[k] = operands.inputs[k] != nullptr ? widen(loaded[k][lane]) : operands.scalars[k];
      }
      result[lane] = operands.apply(values);
    }
    store_pack(operands.out + first, result);
  }

  REMAT_KERNEL void finish_tail(int64_t first) const {
    for (int64_t i = first; i < count; ++i) {
      Array<int64_t, N + 1> offsets;
      for (int k = 0; k <= N; ++k) offsets[k] = i;
      operands.apply_at(offsets);
    }
  }
};

template <class Out, class In, int N, class Function>
struct StridedMap {
  MapOperands<Out, In, N, Function> operands;
  MapLayout<N + 1> layout;
  int64_t run;  // how many elements of the innermost dimension one call takes: 1 or all

  REMAT_KERNEL void operator()(int64_t index) const {
    Array<int64_t, N + 1> offsets{};
    for (int dim = layout.rank - (run > 1 ? 2 : 1); dim >= 0; --dim) {
      const int64_t rest = dim == 0 ? 0 : index / layout.sizes[dim];
      REMAT_UNROLL
      for (int k = 0; k <= N; ++k) offsets[k] += (index - rest * layout.sizes[dim]) * layout.strides[dim][k];
      index = rest;
    }
#ifdef __CUDA_ARCH__
    operands.apply_at(offsets);
#else
    for (int64_t i = 0; i < run; ++i) {
      operands.apply_at(offsets);
      for (int k = 0; k <= N; ++k) offsets[k] += layout.strides[layout.rank - 1][k];
    }
#endif
  }
};

// The function takes and returns Compute types. An input may be the output itself.
template <class Out, class In, int N, class Function>
void map(const Launch& launch, const Operand& out, const Array<MapInput, N>& inputs, Function function) {
  const int64_t count = out->numel();
  if (count == 0) return;
  MapOperands<Out, In, N, Function> operands{out.as<Out>(), {}, {}, function};
  auto address_bits = reinterpret_cast<uintptr_t>(out.data);
  for (int k = 0; k < N; ++k) {
    operands.inputs[k] = inputs[k].tensor.template as<In>();
    operands.scalars[k] = inputs[k].scalar.template to<Compute<In>>();
    address_bits |= reinterpret_cast<uintptr_t>(inputs[k].tensor.data);
  }
  const MapLayout<N + 1> layout(*out.spec, inputs);
  if (layout.is_flat() && address_bits % 16 == 0) {
    using Flat = FlatMap<Out, In, N, Function>;
    for_each_index(launch, ceil_div(count, Flat::kWidth), Flat::kWidth, Flat{operands, count});
  } else {
    const int64_t run = launch.on_cuda ? 1 : layout.sizes[layout.rank - 1];
    for_each_index(launch, count / run, run, StridedMap<Out, In, N, Function>{operands, layout, run});
  }
}

}  // namespace remat::internal
