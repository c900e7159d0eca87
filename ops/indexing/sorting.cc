// sort, argsort and topk. One op finds the indices along the last dimension; the values are gathered by them, which
// gives the gradient too.
#include <remat/allocator/arena.h>
#include <remat/ops/common.h>
#include <remat/ops/gpu_libraries.h>
#include <remat/ops/indexing/sort.h>
#include <remat/ops/kernel/launch.h>

#include <bit>

namespace remat {
namespace internal {
namespace {

// An unsigned number that orders as the value does. All NaNs are equal, and so are the two zeros.
template <class T>
REMAT_KERNEL uint64_t order_key(T value, bool descending) {
  if constexpr (std::is_integral_v<T>) {
    const uint64_t key = static_cast<uint64_t>(value) ^ uint64_t { 1 } << 63U;
    return descending ? ~key : key;
  } else {
    constexpr uint32_t kSign = 1U << 31U;
    const float wide = widen(value);
    const uint32_t bits = wide == 0 ? 0 : same_bits_as<uint32_t>(wide);
    const uint32_t key = std::isnan(wide) ? ~0U : bits >= kSign ? ~bits : bits | kSign;
    return descending ? ~key : key;
  }
}

struct SortShape {
  int64_t rows, columns;
  int64_t kept;  // of each row's indices, the first so many
  bool descending;
};

template <class T>
struct OrderKeysKernel {
  const T* values;
  bool descending;
  int64_t* keys;
  int64_t* positions;

  REMAT_KERNEL void operator()(int64_t position) const {
    keys[position] = static_cast<int64_t>(order_key(values[position], descending));
    positions[position] = position;
  }
};

struct RowKeysKernel {
  const int64_t* positions;
  int64_t columns;
  int64_t* keys;

  REMAT_KERNEL void operator()(int64_t index) const { keys[index] = positions[index] / columns; }
};

struct KeptColumnsKernel {
  const int64_t* positions;
  SortShape shape;
  int64_t* indices;

  REMAT_KERNEL void operator()(int64_t index) const {
    indices[index] = positions[index / shape.kept * shape.columns + index % shape.kept] % shape.columns;
  }
};

class SortRows final : public Op {
 public:
  SortRows(const char* name, const SortShape& shape) : name_(name), shape_(shape) {}
  const char* name() const override { return name_; }
  Specs outputs(std::span<const Spec> inputs) const override {
    Dims sizes = inputs[0].sizes;
    sizes[sizes.size() - 1] = shape_.kept;
    return {contiguous_spec(sizes, kInt64)};
  }

  Preparation prepare(const Problem& problem) const override {
    if (shape_.rows == 0 || shape_.kept == 0) return {};
    if (!problem.on_cuda) return {2 * array_bytes()};
    size_t library_bytes = 0;
    for (const int64_t rows : {rows_at_once(), (shape_.rows - 1) % rows_at_once() + 1}) {
      for (const int bits : {value_bits(problem.inputs[0].dtype), row_bits()}) {
        library_bytes =
            std::max(library_bytes, gpu_libraries(problem.context).sort_workspace_bytes(rows * shape_.columns, bits));
      }
    }
    return {4 * array_bytes() + library_bytes};
  }

  void run(const Launch& launch) const override {
    visit_arithmetic(launch.inputs[0]->dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t first = 0; first < shape_.rows && shape_.kept > 0; first += rows_at_once()) {
        const int64_t rows = std::min(rows_at_once(), shape_.rows - first);
        const OrderKeysKernel<T> keys{launch.inputs[0].as<T>() + first * shape_.columns, shape_.descending,
                                      array(launch, kKeys), array(launch, kPositions)};
        for_each_index(launch, rows * shape_.columns, 1, keys);
        launch.on_cuda ? sort_all_rows_together(launch, rows) : sort_each_row(launch, rows);
        for_each_index(
            launch, rows * shape_.kept, 1,
            KeptColumnsKernel{keys.positions, shape_, launch.outputs[0].as<int64_t>() + first * shape_.kept});
      }
    });
  }

 private:
  // The workspace holds these, of which the CPU needs two, and then the library's own.
  enum Slot : size_t { kKeys, kPositions, kOtherKeys, kOtherPositions, kLibrary };

  // It bounds the workspace, whatever the number of rows.
  int64_t rows_at_once() const { return std::clamp<int64_t>((int64_t{1} << 20U) / shape_.columns, 1, shape_.rows); }
  size_t array_bytes() const {
    return align_up(static_cast<size_t>(rows_at_once() * shape_.columns) * sizeof(int64_t));
  }
  int64_t* array(const Launch& launch, Slot which) const {
    return reinterpret_cast<int64_t*>(launch.workspace + which * array_bytes());
  }
  static int value_bits(DType dtype) { return dtype == kInt64 ? 64 : 32; }
  int row_bits() const { return static_cast<int>(std::bit_width(static_cast<uint64_t>(rows_at_once()))); }

  void sort_each_row(const Launch& launch, int64_t rows) const {
    const int64_t* keys = array(launch, kKeys);
    const auto is_before = [keys](int64_t a, int64_t b) {
      return std::pair(static_cast<uint64_t>(keys[a]), a) < std::pair(static_cast<uint64_t>(keys[b]), b);
    };
    for_each_share(rows, rows * shape_.columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        int64_t* positions = array(launch, kPositions) + row * shape_.columns;
        std::nth_element(positions, positions + shape_.kept, positions + shape_.columns, is_before);
        std::sort(positions, positions + shape_.kept, is_before);
      }
    });
  }

  // By value and then by row. The second sort is stable, so each row stays in the order of its values.
  void sort_all_rows_together(const Launch& launch, int64_t rows) const {
    const int64_t count = rows * shape_.columns;
    const auto sort_positions = [&]([[maybe_unused]] Slot from, [[maybe_unused]] Slot to, [[maybe_unused]] int bits) {
      if constexpr (kWithCuda) {
        sort_on_cuda(
            {array(launch, kKeys), array(launch, from), array(launch, kOtherKeys), array(launch, to), count, bits},
            launch.backend, launch.workspace + kLibrary * array_bytes(),
            launch.preparation.workspace_bytes - kLibrary * array_bytes());
      }
    };
    sort_positions(kPositions, kOtherPositions, value_bits(launch.inputs[0]->dtype));
    for_each_index(launch, count, 1,
                   RowKeysKernel{array(launch, kOtherPositions), shape_.columns, array(launch, kKeys)});
    sort_positions(kOtherPositions, kPositions, row_bits());
  }

  const char* name_;
  SortShape shape_;
};

Tensor sorted_indices(const char* name, const Tensor& input, int64_t dim, bool descending,
                      std::optional<int64_t> count) {
  const auto axis = static_cast<int64_t>(wrap_dim(name, dim, input.sizes()));
  const int64_t columns = input.dim() == 0 ? 1 : input.size(axis);
  const int64_t kept = count.value_or(columns);
  require(kept >= 0 && kept <= columns, name, ": k must be from 0 to ", columns, " for dimension ", dim, " of ",
          input.sizes(), ", got ", kept);
  if (input.dim() == 0) return zeros({}, {.dtype = kInt64, .device = input.device()});
  const Tensor lines = input.detach().transpose(axis, -1);
  const Tensor rows =
      with_spec(lines, contiguous_spec(lines.sizes(), input.is_floating_point() ? input.dtype() : kInt64));
  const SortShape shape{columns == 0 ? 0 : input.numel() / columns, columns, kept, descending};
  return execute(std::make_shared<SortRows>(name, shape), {rows})[0].transpose(axis, -1);
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor Tensor::argsort(int64_t dim, bool descending) const {
  return sorted_indices("sort", *this, dim, descending, {});
}

std::tuple<Tensor, Tensor> Tensor::sort(int64_t dim, bool descending) const {
  const Tensor indices = argsort(dim, descending);
  return {gather(dim, indices), indices};
}

std::tuple<Tensor, Tensor> Tensor::topk(int64_t k, int64_t dim, bool largest, bool /*sorted*/) const {
  const Tensor indices = sorted_indices("topk", *this, dim, largest, k);
  return {gather(dim, indices), indices};
}

}  // namespace remat
