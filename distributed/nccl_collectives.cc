// Collectives run on a stream of their own. Each begins after the device's work so far, as a copy to the host does.
#include <remat/base/check.h>
#include <remat/device/cuda/owned.h>
#include <remat/device/cuda/stream.h>
#include <remat/distributed/job.h>
#include <remat/distributed/transport.h>
#include <remat/runtime/tensor/context.h>

#include <nccl.h>

#include <algorithm>
#include <array>

namespace remat::internal {
namespace {

using distributed::ReduceOp;

void check_nccl(ncclResult_t status) {
  if (status == ncclSuccess) return;
  const std::string message = concat("NCCL failed: ", ncclGetErrorString(status), ". ", ncclGetLastError(nullptr));
  if (status == ncclRemoteError || status == ncclSystemError) throw LostContact(message);
  throw Error(message);
}

bool is_card_shared(int card) {
  using Identity = std::array<char, sizeof(cudaUUID_t)>;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, card), "cudaGetDeviceProperties");
  const auto own = std::to_array(properties.uuid.bytes);
  std::vector<Identity> all(static_cast<size_t>(distributed::world_size()), own);
  start_with_mpi({Collective::Kind::kAllGather},
                 {reinterpret_cast<std::byte*>(all.data()), all.size() * sizeof own, kUInt8})();
  return std::ranges::count(all, own) > 1;
}

class Communicator {
 public:
  explicit Communicator(int card) : card_(card), is_shared_(is_card_shared(card)) {
    // NCCL refuses two ranks on one card, unless it takes them for two machines.
    if (is_shared_) setenv("NCCL_HOSTID", concat("remat-rank-", distributed::rank()).c_str(), 0);
    ncclUniqueId id{};
    if (distributed::rank() == 0) check_nccl(ncclGetUniqueId(&id));
    start_with_mpi({Collective::Kind::kBroadcast}, {reinterpret_cast<std::byte*>(&id), sizeof id, kUInt8})();
    ncclComm_t made = nullptr;
    check_nccl(ncclCommInitRank(&made, distributed::world_size(), id, distributed::rank()));
    ranks_.reset(made);
    // Or else a collective would wait for all the blocks of a long kernel.
    int highest_priority = 0;
    check(cudaDeviceGetStreamPriorityRange(nullptr, &highest_priority), "cudaDeviceGetStreamPriorityRange");
    stream_ = create_owned<decltype(stream_)>("cudaStreamCreate", cudaStreamCreateWithPriority,
                                              unsigned{cudaStreamNonBlocking}, highest_priority);
  }

  Join start(const Collective& collective, Elements elements, Context& context) {
    require(context.device().index() == card_, "this rank's collectives use GPU ", card_, ", but the tensor is on ",
            context.device());
    if (is_shared_) context.add_note("ranks share this card, so their collectives go through sockets, and are slow");
    count_collective();
    Backend& backend = context.backend();
    const auto event = std::make_shared<Event>(make_event(cudaEventDisableTiming));
    check(cudaEventRecord(event->get(), stream_of(backend)), "cudaEventRecord");
    check(cudaStreamWaitEvent(stream_.get(), event->get()), "cudaStreamWaitEvent");
    check_nccl(enqueue(collective, elements));
    check(cudaEventRecord(event->get(), stream_.get()), "cudaEventRecord");
    return [event, &backend] { check(cudaStreamWaitEvent(stream_of(backend), event->get()), "cudaStreamWaitEvent"); };
  }

 private:
  ncclResult_t enqueue(const Collective& collective, Elements elements) const {
    constexpr std::array kByDType{ncclUint8, ncclUint8, ncclInt64, ncclBfloat16, ncclFloat32, ncclFloat16};
    constexpr std::array kByOp{ncclSum, ncclAvg, ncclMin, ncclMax};
    const auto [data, count, dtype] = elements;
    const ncclDataType_t type = kByDType.at(static_cast<size_t>(dtype));
    if (collective.kind == Collective::Kind::kAllReduce)
      return ncclAllReduce(data, data, count, type, kByOp.at(static_cast<size_t>(collective.op)), ranks_.get(),
                           stream_.get());
    if (collective.kind == Collective::Kind::kBroadcast)
      return ncclBroadcast(data, data, count, type, collective.root, ranks_.get(), stream_.get());
    const size_t each = count / static_cast<size_t>(distributed::world_size());
    const std::byte* own = data + static_cast<size_t>(distributed::rank()) * each * element_size(dtype);
    return ncclAllGather(own, data, each, type, ranks_.get(), stream_.get());
  }

  int card_;
  bool is_shared_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<ncclComm_t, ncclCommDestroy> ranks_;
};

// Only close_nccl() destroys it, since that may wait for the other ranks.
Communicator* communicator = nullptr;

}  // namespace

Join start_with_nccl(const Collective& collective, Elements elements, Context& context) {
  if (communicator == nullptr) communicator = new Communicator(context.device().index());
  return communicator->start(collective, elements, context);
}

void close_nccl() { delete std::exchange(communicator, nullptr); }

}  // namespace remat::internal
