// What a query sees and what dropout keeps, for a whole tile and for each of its scores.
#pragma once

#include <remat/ops/attention/tiled/fragments.h>

namespace remat::internal::tiled {

// Scores are kept in units that make a weight a power of 2, which is one instruction.
inline constexpr float kLog2E = 1.4426950408889634F;

struct TilePlace {
  int item, head;  // the query's
  int query_tile, key_tile;
};

// It may say kSome for a tile that is in fact all or none.
REMAT_DEVICE Coverage coverage_of(const Problem& problem, TilePlace tile) {
  const int queries = problem.query.positions;
  const int keys = problem.key.positions;
  const int offset = (tile.key_tile - tile.query_tile) * kTile;
  if (tile.query_tile * kTile >= queries || tile.key_tile * kTile >= keys) return Coverage::kNone;
  if (offset - kTile >= problem.most_offset || offset + kTile <= problem.least_offset) return Coverage::kNone;
  // The forward pass finds a whole tile's largest score before it scales them, which needs a positive scale.
  bool is_whole = offset + kTile - 1 <= problem.most_offset && offset - kTile + 1 >= problem.least_offset &&
                  (tile.key_tile + 1) * kTile <= keys && problem.scale > 0;
  if (problem.documents != nullptr) {
    const DocumentRange* ranges = problem.document_ranges + int64_t{tile.item} * tiles_in(keys);
    const DocumentRange own = ranges[tile.query_tile];
    const DocumentRange other = ranges[tile.key_tile];
    if (own.most < other.least || other.most < own.least) return Coverage::kNone;
    is_whole = is_whole && own.least == own.most && other.least == other.most;
  }
  const Coverage so_far = is_whole ? Coverage::kAll : Coverage::kSome;
  const Mask& mask = problem.mask;
  if (mask.data == nullptr) return so_far;
  int64_t at = 0;
  const auto descend = [&](int size, int index) { at = at * size + (size == 1 ? 0 : index); };
  descend(mask.sizes[0], tile.item);
  descend(mask.sizes[1], tile.head);
  descend(tiles_in(mask.sizes[2]), tile.query_tile);
  descend(tiles_in(mask.sizes[3]), tile.key_tile);
  return lesser(so_far, mask.tiles[at]);
}

// A thread's elements of a tile of scores, whose rows are keys if `kByKeys` and else queries.
template <bool kByKeys>
struct OwnScores {
  int row, column;  // the first of each, as positions
  int rows, columns;

  REMAT_DEVICE OwnScores(const Problem& problem, TilePlace tile)
      : row((kByKeys ? tile.key_tile : tile.query_tile) * kTile + own_row(0)),
        column((kByKeys ? tile.query_tile : tile.key_tile) * kTile + first_column()),
        rows(kByKeys ? problem.key.positions : problem.query.positions),
        columns(kByKeys ? problem.query.positions : problem.key.positions) {}

  // These stop at the last position, so that they can be read from.
  REMAT_DEVICE int row_of(int i) const { return min(row + 8 * which_row(i), rows - 1); }
  REMAT_DEVICE int column_of(int i) const { return min(column + column_step(i), columns - 1); }
};

REMAT_DEVICE float masked(float score, bool is_seen) { return is_seen ? score : -INFINITY; }
template <class Bias>
REMAT_DEVICE float masked(float score, Bias stored) {
  // Models mask with the lowest finite number, which must not overflow in our units.
  constexpr float kLowest = -2e38F;
  const float bias = widen(stored);
  return fmaf(bias < kLowest && bias != -INFINITY ? kLowest : bias, kLog2E, score);
}

template <class Element, bool kByKeys>
REMAT_DEVICE void read_mask(const Mask& mask, TilePlace tile, const OwnScores<kByKeys>& own, Sums& scores) {
  const Element* head =
      reinterpret_cast<const Element*>(mask.data) + tile.item * mask.strides[0] + tile.head * mask.strides[1];
  REMAT_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    const Element* row = head + own.row_of(i) * mask.strides[kByKeys ? 3 : 2];
    scores[i] = masked(scores[i], row[own.column_of(i) * mask.strides[kByKeys ? 2 : 3]]);
  }
}

// Returns what the scores must still be multiplied by. A whole tile leaves that to an instruction that it needs anyway.
template <class T, bool kByKeys>
REMAT_DEVICE float apply_masks(const Problem& problem, TilePlace tile, bool is_whole, Sums& scores) {
  const float scale = problem.scale * kLog2E;
  if (is_whole) return scale;
  const OwnScores<kByKeys> own(problem, tile);
  REMAT_UNROLL
  for (int i = 0; i < kHeld; ++i) scores[i] *= scale;
  if (const Mask& mask = problem.mask; mask.data != nullptr) {
    mask.dtype == kBool      ? read_mask<bool>(mask, tile, own, scores)
    : mask.dtype == kFloat32 ? read_mask<float>(mask, tile, own, scores)
                             : read_mask<T>(mask, tile, own, scores);
  }
  if (problem.documents != nullptr) {
    const int64_t* documents = problem.documents + int64_t{tile.item} * own.rows;
    REMAT_UNROLL
    for (int i = 0; i < kHeld; ++i)
      scores[i] = masked(scores[i], documents[own.row_of(i)] == documents[own.column_of(i)]);
  }
  REMAT_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    const int ahead = own.row + 8 * which_row(i) - own.column;
    const int first = ahead + (kByKeys ? -problem.most_offset : problem.least_offset);
    const int last = min(ahead + (kByKeys ? -problem.least_offset : problem.most_offset), own.columns - 1 - own.column);
    scores[i] = masked(scores[i], column_step(i) >= first && column_step(i) <= last);
  }
  return 1;
}

// Negates the weights that are dropped. The sign costs no register, and packing turns them into zeros for free.
template <bool kByKeys>
REMAT_DEVICE void mark_dropped(const Problem& problem, TilePlace tile, Sums& weights) {
  constexpr int kSquares = kTile / DropoutPattern::kSide;
  const int64_t head = int64_t{tile.item} * problem.query.heads + tile.head;
  REMAT_UNROLL
  for (int square = 0; square < kSquares; ++square) {
    RandomWords numbers =
        problem.dropout.numbers(head, tile.query_tile * kSquares + (kByKeys ? square : warp_in_crew()),
                                tile.key_tile * kSquares + (kByKeys ? warp_in_crew() : square), lane());
    if constexpr (kByKeys) {
      // The warp's words make four squares of 8 x 8. Transposing the whole transposes each, and swaps two of them.
      numbers = {{numbers[0], numbers[2], numbers[1], numbers[3]}};
      REMAT_UNROLL
      for (int i = 0; i < 4; ++i) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(numbers[i]));
    }
    REMAT_UNROLL
    for (int i = 0; i < DropoutPattern::kNumbers; ++i) {
      float& weight = weights[square * DropoutPattern::kNumbers + i];
      weight = problem.dropout.keeps(numbers, i) ? weight : -weight;
    }
  }
}

}  // namespace remat::internal::tiled
