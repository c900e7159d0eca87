#include <remat/distributed/collectives.h>

#include <remat/distributed/job.h>
#include <remat/distributed/pending.h>
#include <remat/ops/common.h>

namespace remat::distributed {
namespace {

using namespace internal;

Tensor in_place(const char* name, const Collective& collective, const Tensor& tensor) {
  require(!tensor.requires_grad() || !GradMode::is_enabled(), name,
          ": it records no gradient; give it tensor.detach(), or call it under NoGradGuard");
  require_changeable(name, storage_of(tensor));
  const Tensor dense = spec_of(tensor).is_dense() ? tensor : tensor.contiguous();
  Pending(collective, dense).finish();
  return tensor.copy_(dense);
}

}  // namespace

Tensor all_reduce(const Tensor& tensor, ReduceOp op) {
  require(op != ReduceOp::AVG || tensor.is_floating_point(), "all_reduce: AVG needs floats, got ", tensor.dtype());
  require(op != ReduceOp::SUM || tensor.dtype() != kBool, "all_reduce: bools have no SUM; MAX is their \"or\"");
  return in_place("all_reduce", {Collective::Kind::kAllReduce, op}, tensor);
}

Tensor broadcast(const Tensor& tensor, int from_rank) {
  require(from_rank >= 0 && from_rank < world_size(), "broadcast: there is no rank ", from_rank, " among ",
          world_size());
  return in_place("broadcast", {.kind = Collective::Kind::kBroadcast, .root = from_rank}, tensor);
}

Tensor all_gather(const Tensor& tensor) {
  const Tensor all = zeros(with_inserted(tensor.sizes(), 0, world_size()), {tensor.dtype(), tensor.device()});
  all[rank()].copy_(tensor.detach());
  return in_place("all_gather", {Collective::Kind::kAllGather}, all);
}

std::vector<double> all_reduce(std::vector<double> numbers, ReduceOp op) {
  if (!is_communicating()) return numbers;
  if constexpr (kWithMpi) reduce_with_mpi(numbers, op == ReduceOp::AVG ? ReduceOp::SUM : op);
  for (double& number : numbers) number /= op == ReduceOp::AVG ? world_size() : 1;
  return numbers;
}

void barrier() { all_reduce(0); }

}  // namespace remat::distributed
