#include <remat/ops/matmul/gemm.h>

#include <cblas.h>

#include <algorithm>
#include <mutex>

namespace remat::internal {

void cpu_gemm(int64_t m, int64_t n, int64_t k, const float* a, MatrixLayout a_layout, const float* b,
              MatrixLayout b_layout, float beta, float* c, int64_t c_leading) {
  static std::once_flag single_threaded;
  std::call_once(single_threaded, openblas_set_num_threads, 1);
  const auto order = [](MatrixLayout layout) { return layout.transposed ? CblasTrans : CblasNoTrans; };
  const auto index = [](int64_t value) { return static_cast<blasint>(value); };
  cblas_sgemm(CblasRowMajor, order(a_layout), order(b_layout), index(m), index(n), index(k), 1, a,
              index(a_layout.leading), b, index(b_layout.leading), beta, c, index(c_leading));
}

// Threads take tiles whose size depends on nothing but the shape.
void run_cpu_matmul(const Launch& launch, const GemmShape& shape) {
  constexpr int64_t kTileRows = 128;
  constexpr int64_t kTileColumns = 512;
  const int64_t row_tiles = (shape.m + kTileRows - 1) / kTileRows;
  const int64_t column_tiles = (shape.n + kTileColumns - 1) / kTileColumns;
  const int64_t tiles = shape.batch * row_tiles * column_tiles;
  const float* bias = launch.inputs[2].as<float>();
#pragma omp parallel for if (tiles > 1 && shape.batch * shape.m * shape.n * shape.k > 1 << 20)
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t item = tile / column_tiles / row_tiles;
    const int64_t row = tile / column_tiles % row_tiles * kTileRows;
    const int64_t column = tile % column_tiles * kTileColumns;
    const int64_t rows = std::min(kTileRows, shape.m - row);
    const int64_t columns = std::min(kTileColumns, shape.n - column);
    const float* a =
        launch.inputs[0].as<float>() + item * shape.a.batch_stride + row * (shape.a.transposed ? 1 : shape.a.leading);
    const float* b = launch.inputs[1].as<float>() + item * shape.b.batch_stride +
                     column * (shape.b.transposed ? shape.b.leading : 1);
    float* c = launch.outputs[0].as<float>() + (item * shape.m + row) * shape.n + column;
    for (int64_t i = 0; bias != nullptr && i < rows; ++i) std::copy_n(bias + column, columns, c + i * shape.n);
    cpu_gemm(rows, columns, shape.k, a, shape.a, b, shape.b, bias != nullptr ? 1 : 0, c, shape.n);
  }
}

}  // namespace remat::internal
