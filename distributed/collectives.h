// Every rank must make the same calls in the same order, from one thread, on tensors of the same shape, dtype and
// layout. Tensors on a GPU go by NCCL, and the call then does not wait for the device. All else goes by MPI.
//
// None of these records a gradient, and none is ever repeated: its result has no lineage. In a dry run they send
// nothing.
#pragma once

#include <remat/runtime/tensor/tensor.h>

namespace remat::distributed {

enum class ReduceOp : uint8_t { SUM, AVG, MIN, MAX };

// These two work in place, and return the tensor.
Tensor all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::SUM);
Tensor broadcast(const Tensor& tensor, int from_rank = 0);
// The ranks' tensors, stacked along a new first dimension.
Tensor all_gather(const Tensor& tensor);

// For counts and results that the host holds.
std::vector<double> all_reduce(std::vector<double> numbers, ReduceOp op = ReduceOp::SUM);
inline double all_reduce(double number, ReduceOp op = ReduceOp::SUM) { return all_reduce(std::vector{number}, op)[0]; }

// Waits until all ranks have come here. It does not wait for their devices.
void barrier();

}  // namespace remat::distributed
