// How a crew holds a matrix of 64 rows, in its registers and in shared memory. The tensor cores fix both layouts, and
// they are the same for Ampere's instructions and for Hopper's (PTX ISA, "Matrix Fragments" and "Swizzling Modes").
#pragma once

#include <remat/ops/attention/tiled/problem.h>

#define REMAT_DEVICE __device__ __forceinline__

namespace remat::internal::tiled {

inline constexpr int kWarpThreads = 32;
inline constexpr int kCrewThreads = 4 * kWarpThreads;
inline constexpr int kWarpRows = 16;
inline constexpr int kHeld = kTile * kTile / kCrewThreads;

// A thread's share of 64 x 64 numbers: 16 columns in each of two rows. The four threads of a quad share their rows.
using Sums = Array<float, kHeld>;
// The same in 16 bits, which is how a product takes its left operand.
using Packed = Array<uint32_t, kHeld / 2>;
// One value for each of a thread's rows.
using RowPair = Array<float, 2>;

REMAT_DEVICE int lane() { return static_cast<int>(threadIdx.x) % kWarpThreads; }
REMAT_DEVICE int warp_in_crew() { return static_cast<int>(threadIdx.x) % kCrewThreads / kWarpThreads; }
// Tells the compiler that a warp agrees on a value. It can then keep it once for the warp, where Hopper's copies and
// products want their addresses.
REMAT_DEVICE int agreed(int value) { return __shfl_sync(~0U, value, 0); }
REMAT_DEVICE int warp() { return agreed(static_cast<int>(threadIdx.x) / kWarpThreads); }
REMAT_DEVICE int crew() { return agreed(static_cast<int>(threadIdx.x) / kCrewThreads); }

// Where element `i` of a thread's share lies.
__host__ __device__ constexpr int which_row(int i) { return i / 2 % 2; }
__host__ __device__ constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }
REMAT_DEVICE int own_row(int which) { return warp_in_crew() * kWarpRows + lane() / 4 + 8 * which; }
REMAT_DEVICE int first_column() { return lane() % 4 * 2; }

REMAT_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}
REMAT_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0U, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0U, value, 2));
}

REMAT_DEVICE float power_of_2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

template <class T, bool kZeroesNegatives = false>
REMAT_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
#define REMAT_CONVERT(kind) asm("cvt.rn." kind "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low))
  if constexpr (std::is_same_v<T, BFloat16>) {
    if constexpr (kZeroesNegatives) REMAT_CONVERT("relu.bf16");
    if constexpr (!kZeroesNegatives) REMAT_CONVERT("bf16");
  } else {
    if constexpr (kZeroesNegatives) REMAT_CONVERT("relu.f16");
    if constexpr (!kZeroesNegatives) REMAT_CONVERT("f16");
  }
#undef REMAT_CONVERT
  return pair;
}

template <class T, bool kZeroesNegatives = false>
REMAT_DEVICE Packed pack(const Sums& sums) {
  Packed packed;
  REMAT_UNROLL
  for (int i = 0; i < kHeld / 2; ++i) packed[i] = pack_pair<T, kZeroesNegatives>(sums[2 * i], sums[2 * i + 1]);
  return packed;
}

// 64 x 64 numbers of 16 bits in shared memory, on a multiple of 1,024 bytes. A head of width 128 takes two. Each row's
// eight chunks of 16 bytes are shuffled by the row's number, so that reading down a column uses all the banks.
struct Panel {
  static constexpr int kChunks = 8;
  static constexpr int kChunkWidth = kTile / kChunks;
  static constexpr uint32_t kRowBytes = 128;
  static constexpr uint32_t kBytes = kTile * kRowBytes;

  uint32_t sixteenths;  // of its address, which is how Hopper's products name it

  REMAT_DEVICE uint32_t address() const { return 16 * sixteenths; }
  REMAT_DEVICE Panel operator+(int panels) const {
    return {sixteenths + static_cast<uint32_t>(panels) * (kBytes / 16)};
  }
  REMAT_DEVICE uint32_t chunk(int row, int index) const {
    return address() + static_cast<uint32_t>(row) * kRowBytes + static_cast<uint32_t>(index ^ (row % kChunks)) * 16;
  }
};

template <class T>
REMAT_DEVICE T* shared_at(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Four squares of 8 x 8. Each run of eight lanes gives the addresses of one square's rows.
template <bool kTransposed>
REMAT_DEVICE Array<uint32_t, 4> load_squares(uint32_t address) {
  Array<uint32_t, 4> words;
#define REMAT_LOAD(kind)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (kTransposed) REMAT_LOAD(".trans");
  if constexpr (!kTransposed) REMAT_LOAD("");
#undef REMAT_LOAD
  return words;
}

REMAT_DEVICE Packed load_packed(Panel panel) {
  Packed packed;
  REMAT_UNROLL
  for (int step = 0; step < 4; ++step) {
    const auto words =
        load_squares<false>(panel.chunk(warp_in_crew() * kWarpRows + lane() % 16, 2 * step + lane() / 16));
    REMAT_UNROLL
    for (int i = 0; i < 4; ++i) packed[4 * step + i] = words[i];
  }
  return packed;
}

// Writes a crew's rows, scaled, by way of panels that it is done with, so that each store is a whole chunk.
template <class T, int kPanels>
REMAT_DEVICE void store_rows(const Array<Sums, kPanels>& sums, RowPair scales, Panel spare, const Heads& to, int item,
                             int head, int tile) {
  __syncthreads();
  REMAT_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    REMAT_UNROLL
    for (int i = 0; i < kHeld; i += 2) {
      const float scale = scales[which_row(i)];
      shared_at<uint32_t>((spare + panel).chunk(own_row(which_row(i)), i / 4))[lane() % 4] =
          pack_pair<T>(sums[panel][i] * scale, sums[panel][i + 1] * scale);
    }
  }
  __syncwarp();
  constexpr int kRowChunks = kPanels * Panel::kChunks;
  const int chunk = lane() % kRowChunks;
  REMAT_UNROLL
  for (int first = 0; first < kWarpRows; first += kWarpThreads / kRowChunks) {
    const int row = warp_in_crew() * kWarpRows + first + lane() / kRowChunks;
    if (tile * kTile + row >= to.positions || chunk * Panel::kChunkWidth >= to.width) continue;
    reinterpret_cast<uint4*>(to.row(item, head, tile * kTile + row))[chunk] =
        *shared_at<uint4>((spare + chunk / Panel::kChunks).chunk(row, chunk % Panel::kChunks));
  }
}

}  // namespace remat::internal::tiled
