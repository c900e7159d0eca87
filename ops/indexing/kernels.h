// Picking rows out of [outer, length, inner] by index, and writing them back. add_rows.h adds them back.
#pragma once

#include <remat/ops/kernel/divider.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal {

struct RowsShape {
  int64_t outer;
  int64_t length;
  Divider picks;  // how many indices there are
  Divider inner;

  struct Place {
    int64_t outer, pick, inner;
  };

  // In [outer, picks, inner].
  REMAT_KERNEL Place locate(int64_t offset) const {
    const auto [row, column] = inner.divide(offset);
    const auto [slab, pick] = picks.divide(row);
    return {slab, pick, column};
  }
  REMAT_KERNEL int64_t at(const Place& place, int64_t row, int64_t rows) const {
    return (place.outer * rows + row) * inner.value() + place.inner;
  }
};

// It moves bits, so `Word` is any type of the elements' size, or a pack of them. A bad index gives all ones: NaN.
template <class Word, int N>
struct TakeRowsKernel {
  RowsShape shape;
  const Word* source;
  const int64_t* indices;
  Word* out;
  FaultReport* fault;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const RowsShape::Place place = shape.locate(pack * N);
    const int64_t row = indices[place.pick];
    if (row >= 0 && row < shape.length) {
      return store_pack(out + pack * N, load_pack<N>(source + shape.at(place, row, shape.length)));
    }
    for (int i = 0; i < N; ++i) out[pack * N + i] = static_cast<Word>(~Word{0});
    if (place.outer == 0 && place.inner == 0) report_fault(fault, {Fault::kIndexOutOfRange, row, shape.length});
  }
};

// The keys to sort by: an index that gets no gradient becomes `length`, and so goes last.
struct SortKeysKernel {
  const int64_t* indices;
  int64_t length;
  int64_t skipped;
  int64_t* keys;
  int64_t* positions;

  REMAT_KERNEL void operator()(int64_t position) const {
    const int64_t row = indices[position];
    keys[position] = row < 0 || row >= length || row == skipped ? length : row;
    positions[position] = position;
  }
};

// Writes elements at the sorted offsets `keys`. Of each run of equal keys, the last one counts.
template <class T>
struct ScatterKernel {
  int64_t count;
  const T* source;
  const int64_t* keys;
  const int64_t* positions;
  T* target;

  REMAT_KERNEL void operator()(int64_t last) const {
    if (last + 1 == count || keys[last + 1] != keys[last]) target[keys[last]] = source[positions[last]];
  }
};

// Turns gather's indices into offsets in the contiguous source. A bad one is reported, and becomes 0.
struct GatherOffsetsKernel {
  int rank;
  int dim;
  int64_t length;
  Array<Divider, Dims::kCapacity> sizes;  // the index's
  Array<int64_t, Dims::kCapacity> strides;
  const int64_t* indices;
  int64_t* offsets;
  FaultReport* fault;

  REMAT_KERNEL void operator()(int64_t position) const {
    const int64_t index = indices[position];
    const bool valid = index >= 0 && index < length;
    if (!valid) report_fault(fault, {Fault::kIndexOutOfRange, index, length});
    int64_t offset = 0;
    int64_t rest = position;
    for (int axis = rank - 1; axis >= 0; --axis) {
      const Divider::Result split = sizes[axis].divide(rest);
      offset += (axis == dim ? index : split.remainder) * strides[axis];
      rest = split.quotient;
    }
    offsets[position] = valid ? offset : 0;
  }
};

}  // namespace remat::internal
