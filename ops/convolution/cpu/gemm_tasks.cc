// Convolution through GEMM, a tile of output pixels at a time. A task's scratch holds the tile's patches.
#include <remat/ops/convolution/cpu/tasks.h>
#include <remat/ops/kernel/numeric.h>
#include <remat/ops/matmul/gemm.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr int64_t kTileFloats = 1 << 15;

class Tiling {
 public:
  explicit Tiling(const Convolution& conv)
      : c(conv),
        group_in(conv.in_channels / conv.groups),
        group_out(conv.out_channels / conv.groups),
        taps(group_in * conv.kernel.volume()),
        image_pixels(conv.output.volume()),
        pixels(conv.batch * image_pixels),
        rows(std::min(std::max<int64_t>(kTileFloats / taps, 32), by_image() ? image_pixels : pixels)),
        tiles(ceil_div(pixels, rows)),
        weight_floats(conv.out_channels * taps),
        tasks(by_image()                        ? conv.batch
              : conv.pass == ConvPass::kForward ? tiles
                                                : std::clamp<int64_t>(tiles / 8, 1, kWeightGradientTasks)) {}

  // Patches overlap, so one thread makes all of an image's gradient.
  bool by_image() const { return c.pass == ConvPass::kInputGradient; }

  // Calls visit(offset in the patch matrix, offset in the input or -1 for padding, floats) over the patches.
  template <class Visit>
  void for_each_run(int64_t first_pixel, int64_t count, int64_t group, Visit visit) const {
    const bool rows_are_contiguous = c.groups == 1 && c.dilation.w == 1;
    int64_t at = 0;
    for (int64_t pixel = first_pixel; pixel < first_pixel + count; ++pixel) {
      const int64_t image = pixel / image_pixels;
      const int64_t front = pixel % image_pixels / c.output.w / c.output.h * c.stride.d - c.padding.d;
      const int64_t top = pixel / c.output.w % c.output.h * c.stride.h - c.padding.h;
      const int64_t left = pixel % c.output.w * c.stride.w - c.padding.w;
      const int64_t step = rows_are_contiguous && left >= 0 && left + c.kernel.w <= c.input.w ? c.kernel.w : 1;
      for (int64_t q = 0; q < c.kernel.d; ++q) {
        for (int64_t r = 0; r < c.kernel.h; ++r) {
          const int64_t z = front + q * c.dilation.d;
          const int64_t y = top + r * c.dilation.h;
          const bool has_row = z >= 0 && z < c.input.d && y >= 0 && y < c.input.h;
          const int64_t row = ((image * c.input.d + z) * c.input.h + y) * c.input.w;
          for (int64_t s = 0; s < c.kernel.w; s += step, at += step * group_in) {
            const int64_t x = left + s * c.dilation.w;
            visit(at, has_row && x >= 0 && x < c.input.w ? (row + x) * c.in_channels + group * group_in : -1,
                  step * group_in);
          }
        }
      }
    }
  }

  void gather(const float* input, int64_t first_pixel, int64_t count, int64_t group, float* patches) const {
    for_each_run(first_pixel, count, group, [&](int64_t at, int64_t from, int64_t floats) {
      from < 0 ? std::fill_n(patches + at, floats, 0.F) : std::copy_n(input + from, floats, patches + at);
    });
  }

  void scatter_add(const float* patches, int64_t first_pixel, int64_t count, int64_t group, float* input) const {
    for_each_run(first_pixel, count, group, [&](int64_t at, int64_t to, int64_t floats) {
      for (int64_t i = 0; to >= 0 && i < floats; ++i) input[to + i] += patches[at + i];
    });
  }

  const Convolution c;
  const int64_t group_in, group_out, taps, image_pixels, pixels, rows, tiles, weight_floats, tasks;
};

void forward_tile(const Tiling& t, const ConvData& data, int64_t tile, float* patches) {
  const int64_t first = tile * t.rows;
  const int64_t count = std::min(t.rows, t.pixels - first);
  for (int64_t group = 0; group < t.c.groups; ++group) {
    t.gather(data.input, first, count, group, patches);
    cpu_gemm(count, t.group_out, t.taps, patches, {false, t.taps}, data.weight + group * t.group_out * t.taps,
             {true, t.taps}, 0, data.output + first * t.c.out_channels + group * t.group_out, t.c.out_channels);
  }
}

void input_gradient_of_image(const Tiling& t, const ConvData& data, int64_t image, float* patches) {
  const int64_t image_floats = t.c.input.volume() * t.c.in_channels;
  std::fill_n(data.input + image * image_floats, image_floats, 0.F);
  const int64_t end = (image + 1) * t.image_pixels;
  for (int64_t first = image * t.image_pixels; first < end; first += t.rows) {
    const int64_t count = std::min(t.rows, end - first);
    for (int64_t group = 0; group < t.c.groups; ++group) {
      cpu_gemm(count, t.taps, t.group_out, data.output + first * t.c.out_channels + group * t.group_out,
               {false, t.c.out_channels}, data.weight + group * t.group_out * t.taps, {false, t.taps}, 0, patches,
               t.taps);
      t.scatter_add(patches, first, count, group, data.input);
    }
  }
}

void weight_gradient_part(const Tiling& t, const ConvData& data, int64_t task, float* patches) {
  const int64_t first_tile = task * t.tiles / t.tasks;
  for (int64_t tile = first_tile; tile < (task + 1) * t.tiles / t.tasks; ++tile) {
    const int64_t first = tile * t.rows;
    const int64_t count = std::min(t.rows, t.pixels - first);
    for (int64_t group = 0; group < t.c.groups; ++group) {
      t.gather(data.input, first, count, group, patches);
      cpu_gemm(t.group_out, t.taps, count, data.output + first * t.c.out_channels + group * t.group_out,
               {true, t.c.out_channels}, patches, {false, t.taps}, tile == first_tile ? 0 : 1,
               data.weight + group * t.group_out * t.taps, t.taps);
    }
  }
}

class GemmTasks final : public ConvTasks {
 public:
  explicit GemmTasks(const Convolution& conv) : tiling_(conv) {}

  Needs needs() const override { return {tiling_.tasks, tiling_.rows * tiling_.taps, tiling_.weight_floats, false}; }

  void run(int64_t task, const ConvData& data, float* scratch) const override {
    const auto run_task = tiling_.c.pass == ConvPass::kForward ? forward_tile
                          : tiling_.by_image()                 ? input_gradient_of_image
                                                               : weight_gradient_part;
    run_task(tiling_, data, task, scratch);
  }

 private:
  Tiling tiling_;
};

}  // namespace

std::unique_ptr<ConvTasks> gemm_tasks(const Convolution& conv) { return std::make_unique<GemmTasks>(conv); }

}  // namespace remat::internal
