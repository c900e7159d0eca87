// On the CPU, a convolution is cut into tasks that each run on one thread. The tasks and the order of all sums follow
// from the shape alone, so the number of threads and the budget change the speed but never the bits.
#pragma once

#include <remat/ops/convolution/convolution.h>

namespace remat::internal {

struct ConvData {
  float* input;
  float* weight;
  float* output;
};

// Each task of a weight gradient gives a whole one, and these are added. So there should be few.
inline constexpr int64_t kWeightGradientTasks = 16;

class ConvTasks {
 public:
  struct Needs {
    int64_t tasks;
    int64_t scratch_floats;  // for each task that is running
    int64_t weight_floats;   // as the tasks lay the weight out
    bool rearranges_weight;
  };

  virtual ~ConvTasks() = default;
  virtual Needs needs() const = 0;
  virtual void run(int64_t task, const ConvData& data, float* scratch) const = 0;
  // From the tensor's layout to the tasks', or for a weight gradient the other way.
  virtual void rearrange_weight(float* /*from*/, float* /*to*/, float* /*scratch*/) const {}
};

// For any shape.
std::unique_ptr<ConvTasks> gemm_tasks(const Convolution& conv);
// Null if it would be no faster. Only a build with oneDNN defines it.
std::unique_ptr<ConvTasks> onednn_tasks(const Convolution& conv);

}  // namespace remat::internal
