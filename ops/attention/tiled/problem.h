// Attention by tiles: the library's own fused kernels, for GPUs from Ampere on. This is what they are told.
//
// The scores of one head are cut into tiles of 64 queries by 64 keys, and a tile only ever exists in registers. Four
// warps, a crew, stay with 64 positions of one side while the other side streams past them through shared memory:
//
//                  keys                 pass          stays       streams     each crew adds up
//              +---+---+---+            forward       Q           K, V        the result
//              | \ |   |   |            query grad    Q, dO       K, V        dQ, and a full bias's gradient
//     queries  +---+---+---+            key grad      K, V        Q, dO       dK, dV, and a key bias's gradient
//              | # | \ |   |
//              +---+---+---+            # all of it is seen: no mask is read
//              | # | # | \ |            \ some: the masks are applied to each score
//              +---+---+---+              none: skipped
//
// The backward pass is two kernels, and both compute the scores again. That is seven products for each tile where one
// kernel would need five. In return each gradient is summed by one crew in a fixed order, so the bits repeat, with no
// atomic additions and no workspace the size of the scores.
#pragma once

#include <remat/device/card.h>
#include <remat/ops/attention/dropout_pattern.h>
#include <remat/runtime/tensor/op.h>

namespace remat::internal::tiled {

inline constexpr int kTile = 64;
inline constexpr int kWidestHead = 128;
// Positions and their differences are ints.
inline constexpr int kMostPositions = 1 << 29;

REMAT_KERNEL int tiles_in(int positions) { return (positions + kTile - 1) / kTile; }

// [batch, heads, positions, width] in 16 bits. Each row is whole, and starts on a multiple of 16 bytes.
struct Heads {
  uint16_t* data;
  int64_t item_stride, head_stride, position_stride;
  int heads, positions, width;

  REMAT_KERNEL uint16_t* row(int item, int head, int position) const {
    return data + item * item_stride + head * head_stride + position * position_stride;
  }
};

// How much of a tile its queries see, with nothing added to the scores.
enum class Coverage : uint8_t { kNone, kSome, kAll };

struct DocumentRange {
  int64_t least, most;
};

// A dimension that is broadcast has the size 1 and the stride 0.
struct Mask {
  const std::byte* data;  // may be null
  DType dtype;            // bool, float32, or the query's
  Array<int, 4> sizes;
  Array<int64_t, 4> strides;
  Coverage* tiles;  // contiguous, with one for each tile of `sizes`

  int64_t tile_count() const { return int64_t{sizes[0]} * sizes[1] * tiles_in(sizes[2]) * tiles_in(sizes[3]); }
};

// What the backward pass needs of each query of a tile. A query that is past the end or sees nothing has an infinite
// log_total, so its weights are 0.
struct TileStatistics {
  Array<float, kTile> log_totals;
  Array<float, kTile> mean_gradients;  // of its weights' gradients, weighted by them; which is its result . dO
};

struct Problem {
  DType dtype;
  int batch;
  // The keys and the values have the same heads, whose count divides the query's. Their gradients may have several
  // heads for each of those, to be summed, so that a few heads can keep the whole GPU busy.
  Heads query, key, value, result, grad, query_grad, key_grad, value_grad;
  float scale;
  int least_offset, most_offset;  // a query sees the keys whose position minus its own is within these
  const int64_t* documents;       // may be null
  DocumentRange* document_ranges;
  Mask mask;
  DropoutPattern dropout;

  float* log_totals;  // [batch, heads, queries]: the logarithm to base 2 of the sum that normalizes a query's weights
  // A huge bias on all of a query's keys swallows the rest of its log_total. Its weights are then too large by a factor
  // that is the same for all its keys, so multiplying its dO by this puts its gradients right. May be null.
  float* corrections;
  TileStatistics* statistics;

  // At most one of these is set. The kernels add to it.
  float* key_bias_grad;   // [batch, heads, keys]
  float* full_bias_grad;  // [items_at_once, heads_at_once, queries, keys]
  // The query grad pass takes one launch for each such part of the batch and the heads, so no two crews share a sum.
  int items_at_once, heads_at_once;
};

enum class Pass : uint8_t { kForward, kQueryGrad, kKeyGrad };

bool is_built_for(const Card& card);
// Each needs those before it. The first fills in the mask's tiles and the documents' ranges.
void summarize_masks(const Launch& launch, const Problem& problem);
void gather_statistics(const Launch& launch, const Problem& problem);
void run_pass(const Launch& launch, const Problem& problem, Pass pass);

// Hopper's instructions run only on Hopper. Ampere's run on all later GPUs too.
void run_on_hopper(const Launch& launch, const Problem& problem, Pass pass);
void run_on_ampere(const Launch& launch, const Problem& problem, Pass pass);

}  // namespace remat::internal::tiled
