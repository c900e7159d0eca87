// out = f(inputs...), elementwise, over any strides and with broadcasting.
#pragma once

#include <remat/ops/kernel/divider.h>
#include <remat/ops/kernel/launch.h>

// A kernel's function that the CPU calls, and a GPU inlines.
#ifdef __CUDA_ARCH__
#define REMAT_KERNEL_OUT_OF_LINE REMAT_KERNEL
#elif defined(__CUDACC__)
#define REMAT_KERNEL_OUT_OF_LINE __host__ __device__ __attribute__((noinline))
#else
#define REMAT_KERNEL_OUT_OF_LINE __attribute__((noinline))
#endif

namespace remat::internal {

// An input of a map: a tensor, or one number for all elements.
struct MapInput {
  Operand tensor;
  Scalar scalar = 0;
};

// The output's dimensions in memory order, merged wherever all N operands allow. Operand 0 is the output.
// Hundreds of maps use it, and a copy of its loops in each would add a third to their time to compile.
template <int N>
struct MapLayout {
  int rank = 0;
  Array<Divider, Dims::kCapacity> sizes{};
  Array<Array<int64_t, N>, Dims::kCapacity> strides{};

  [[gnu::noinline]] MapLayout(const Spec& out, const Array<MapInput, N - 1>& inputs) {
    Array<Dims, N> all{out.strides};
    for (int k = 1; k < N; ++k) {
      all[k] = inputs[k - 1].tensor ? broadcast_to(*inputs[k - 1].tensor.spec, out.sizes).strides : out.strides;
    }
    for (const int64_t signed_dim : memory_order(out)) {
      const auto dim = static_cast<size_t>(signed_dim);
      if (out.sizes[dim] == 1) continue;
      bool merges = rank > 0;
      for (int k = 0; k < N && merges; ++k) merges = strides[rank - 1][k] == all[k][dim] * out.sizes[dim];
      if (!merges) ++rank;
      sizes[rank - 1] = sizes[rank - 1].value() * out.sizes[dim];
      for (int k = 0; k < N; ++k) strides[rank - 1][k] = all[k][dim];
    }
    rank = std::max(rank, 1);
  }

  // Whether each run of `width` elements is a whole pack in each operand, or in an input one repeated element.
  [[gnu::noinline]] bool has_packs(int width) const {
    bool has = strides[rank - 1][0] == 1 && (rank == 1 || sizes[rank - 1].value() % width == 0);
    for (int k = 0; k < N; ++k) {
      has = has && strides[rank - 1][k] <= 1;
      for (int dim = 0; dim < rank - 1 && strides[rank - 1][k] == 1; ++dim) has = has && strides[dim][k] % width == 0;
    }
    return has;
  }

  REMAT_KERNEL_OUT_OF_LINE Array<int64_t, N> offsets_of(int64_t index) const {
    Array<int64_t, N> offsets{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = rank - 1; dim >= 0; --dim) {
      const Divider::Result split = dim == 0 ? Divider::Result{0, index} : sizes[dim].divide(index);
      REMAT_UNROLL
      for (int k = 0; k < N; ++k) offsets[k] += split.remainder * strides[dim][k];
      index = split.quotient;
    }
    return offsets;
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
struct PackedMap {
  static constexpr int kWidth = sizeof(Out) > sizeof(In) ? kPackWidth<Out> : kPackWidth<In>;
  MapOperands<Out, In, N, Function> operands;
  MapLayout<N + 1> layout;
  Array<bool, N> packed;  // otherwise the input is the same along the pack

  REMAT_KERNEL void operator()(int64_t pack) const {
    Array<int64_t, N + 1> offsets;
    if (layout.rank == 2) {  // as with a bias; the loop over any rank would cost more than the loads
      const auto [row, column] = layout.sizes[1].divide(pack * kWidth);
      REMAT_UNROLL
      for (int k = 0; k <= N; ++k) offsets[k] = row * layout.strides[0][k] + column * layout.strides[1][k];
    } else if (layout.rank > 2) {
      offsets = layout.offsets_of(pack * kWidth);
    } else {
      REMAT_UNROLL
      for (int k = 0; k <= N; ++k) offsets[k] = k == 0 || packed[greater(k - 1, 0)] ? pack * kWidth : 0;
    }
    Array<Pack<In, kWidth>, N> loaded{};
    Array<Compute<In>, N> repeated = operands.scalars;
    REMAT_UNROLL
    for (int k = 0; k < N; ++k) {
      if (packed[k]) loaded[k] = load_pack<kWidth>(operands.inputs[k] + offsets[k + 1]);
      if (!packed[k] && operands.inputs[k] != nullptr) repeated[k] = widen(operands.inputs[k][offsets[k + 1]]);
    }
    Pack<Out, kWidth> result;
    REMAT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      Array<Compute<In>, N> values;
      REMAT_UNROLL
      for (int k = 0; k < N; ++k) values[k] = packed[k] ? widen(loaded[k][lane]) : repeated[k];
      result[lane] = operands.apply(values);
    }
    store_pack(operands.out + offsets[0], result);
  }
};

template <class Out, class In, int N, class Function>
struct StridedMap {
  MapOperands<Out, In, N, Function> operands;
  MapLayout<N + 1> layout;
  int64_t first;
  int64_t run;  // how many elements of the innermost dimension one call takes: 1 or all

  REMAT_KERNEL void operator()(int64_t index) const {
    Array<int64_t, N + 1> offsets = layout.offsets_of(first + index * run);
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
  using Packed = PackedMap<Out, In, N, Function>;
  const int64_t packs = layout.has_packs(Packed::kWidth) && address_bits % 16 == 0 ? count / Packed::kWidth : 0;
  Array<bool, N> packed;
  for (int k = 0; k < N; ++k) packed[k] = operands.inputs[k] != nullptr && layout.strides[layout.rank - 1][k + 1] == 1;
  for_each_index(launch, packs, Packed::kWidth, Packed{operands, layout, packed});
  const int64_t done = packs * Packed::kWidth;
  const int64_t run = launch.on_cuda || done > 0 ? 1 : layout.sizes[layout.rank - 1].value();
  for_each_index(launch, (count - done) / run, run, StridedMap<Out, In, N, Function>{operands, layout, done, run});
}

}  // namespace remat::internal
