// Every rank of a job runs these tests, in step. ranks_test.py starts it, in a folder of its own, with
// the type of device in DEVICE_TYPE. A test must not return early on one rank alone, so none uses ASSERT.
#include <remat/distributed.h>

#include <gtest/gtest.h>

#include <csignal>
#include <thread>

#include "support/testing.h"

namespace remat::testing {
namespace {

namespace dist = distributed;
using dist::ReduceOp;

constexpr int64_t kWidth = 64;
constexpr size_t kWeightBytes = kWidth * kWidth * sizeof(float);
constexpr int kLayers = 12;
constexpr size_t kModelBytes = kLayers * kWeightBytes;
const dist::DataParallelOptions kSmallBuckets{.bucket_bytes = 5 * kWeightBytes / 2};

bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

// Its first and last layers share a weight.
nn::Sequential make_tower(Device device) {
  nn::Sequential model;
  std::vector<nn::Linear> layers;
  for (int i = 0; i < kLayers; ++i) {
    model->push_back(layers.emplace_back(kWidth, kWidth));
    model->push_back(nn::LayerNorm(kWidth));
    model->push_back(nn::GELU());
  }
  layers.back()->weight = layers[0]->weight;
  model->to(device);
  return model;
}

class OnEachRank : public ::testing::Test {
 protected:
  OnEachRank() { manual_seed(dist::seed_of_rank(0)); }

  // The same numbers on every rank.
  Tensor rows(int64_t count, uint64_t seed) const {
    const RngState own = get_rng_state();
    manual_seed(1000 + seed);
    Tensor all = randn({count, kWidth}).to(device);
    set_rng_state(own);
    return all;
  }
  Tensor own_rows(int64_t each, uint64_t seed) const { return rows(each * ranks, seed).narrow(0, each * rank, each); }

  void expect_alike_on_all_ranks(const Tensors& tensors) const {
    for (const Tensor& tensor : tensors) {
      const Tensor all = dist::all_gather(tensor.cpu());
      for (int other = 0; other < ranks; ++other) EXPECT_EQ(bits(all[other]), bits(tensor));
    }
  }

  // What this rank's copy gets from the loss, by itself.
  static Tensors local_gradients(const nn::Module& model, const Tensor& loss) {
    return autograd::grad({loss}, model.parameters());
  }
  static void expect_gradients(const nn::Module& model, const Tensors& expected) {
    const Tensors parameters = model.parameters();
    for (size_t i = 0; i < parameters.size(); ++i)
      EXPECT_LT(relative_error(parameters[i].grad().cpu(), expected[i].cpu()), 1e-4) << i;
  }

  // With dropout, accumulation and clipping. Returns the weights' bits.
  std::vector<std::string> train(bool shards, int steps, const std::string& checkpoint = "") const {
    manual_seed(dist::seed_of_rank(0));
    const dist::DistributedDataParallel model(make_tower(device), kSmallBuckets);
    optim::AdamW adam(model->parameters(), {.moment_dtype = kBFloat16});
    if (shards) dist::shard_state(adam);
    int64_t step = std::filesystem::exists(checkpoint) ? dist::load_checkpoint(checkpoint, *model.module, adam) : 0;
    const auto backward = [&] {
      model(dropout(randn({128, kWidth}).to(device), 0.1, true)).square().mean().backward();
    };
    for (; step < steps; ++step) {
      {
        const auto only_adds = model.no_sync();
        backward();
      }
      backward();
      nn::utils::clip_grad_norm_(model->parameters(), 0.1);
      adam.step();
      adam.zero_grad(step % 3 != 0);
      wait_for_plan(device);
    }
    if (!checkpoint.empty()) dist::save_checkpoint(checkpoint, *model.module, adam, {step});
    return bits(model->parameters());
  }

  const int rank = dist::rank();
  const int ranks = dist::world_size();
  const Device device = dist::local_device(std::string(std::getenv("DEVICE_TYPE")) + "+remat");
  ScopedContext context{device};
};

TEST_F(OnEachRank, CollectivesServeEveryDtype) {
  const auto last = static_cast<float>(ranks);
  const float sum = last * (last + 1) / 2;
  for (const DType dtype : {kFloat32, kBFloat16, kFloat16, kInt64, kUInt8}) {
    const auto own = [&] { return full({3}, rank + 1, {dtype, device}); };
    EXPECT_EQ(floats(dist::all_reduce(own())), Floats(3, sum)) << dtype;
    EXPECT_EQ(floats(dist::all_reduce(own(), ReduceOp::MIN)), Floats(3, 1)) << dtype;
    EXPECT_EQ(floats(dist::all_reduce(own(), ReduceOp::MAX)), Floats(3, last)) << dtype;
    EXPECT_EQ(floats(dist::broadcast(own(), ranks - 1)), Floats(3, last)) << dtype;
    EXPECT_EQ(floats(dist::all_gather(own()).select(1, 2)), floats(arange(ranks) + 1)) << dtype;
    if (!is_floating_point(dtype)) continue;
    EXPECT_EQ(floats(dist::all_reduce(own(), ReduceOp::AVG)), Floats(3, sum / last)) << dtype;
  }
  EXPECT_EQ(dist::all_reduce(0x1p40 + rank, ReduceOp::AVG), 0x1p40 + (ranks - 1) / 2.0);
  EXPECT_TRUE(has(error_of([&] { dist::broadcast(ones({1}), ranks); }), "no rank"));
  EXPECT_TRUE(has(error_of([&] { dist::all_reduce(arange(2), ReduceOp::AVG); }), "needs floats"));
  EXPECT_TRUE(has(error_of([&] { dist::all_reduce(ones({1}).requires_grad_()); }), "no gradient"));
}

TEST_F(OnEachRank, ACollectiveWritesThroughAViewAndIsNeverRepeated) {
  const Tensor matrix = full({2, 2}, rank, {.device = device}) + 1;
  const Tensor before = matrix.exp();
  const std::string bits_before = bits(before);
  evict(matrix);
  dist::all_reduce(matrix.select(1, 0), ReduceOp::MAX);
  dist::all_reduce(matrix[1], ReduceOp::MIN);
  evict_all(device);
  const auto most = static_cast<float>(ranks);
  EXPECT_EQ(floats(matrix), (Floats{most, static_cast<float>(rank + 1), most, 1}));
  EXPECT_EQ(bits(before), bits_before);
}

TEST_F(OnEachRank, GradientsAreThoseOfTheWholeBatchAndStartToTravelEarly) {
  dist::DataParallelOptions options = kSmallBuckets;
  int buckets = 0;
  options.before_reduction = [&](size_t /*bytes*/) { ++buckets; };
  const dist::DistributedDataParallel model(make_tower(device), options);
  expect_alike_on_all_ranks(model->parameters());
  const Tensors expected = local_gradients(*model.module, model(rows(int64_t{8} * ranks, 1)).square().mean());

  const Tensor x = own_rows(8, 1).clone().requires_grad_();
  int buckets_before_the_end = 0;
  x.register_hook([&](const Tensor& /*grad*/) { buckets_before_the_end = buckets; });
  for (int pass = 0; pass < 2; ++pass) {
    const auto only_adds = model.no_sync();
    (model(x).square().mean() / 4).backward();
  }
  EXPECT_EQ(buckets, 0);
  (model(x).square().mean() / 2).backward();
  EXPECT_GT(buckets_before_the_end, 2);
  expect_gradients(*model.module, expected);
  expect_alike_on_all_ranks({model->parameters()[0].grad(), model->parameters().back().grad()});
}

TEST_F(OnEachRank, AMatrixDoesNotWaitForAVectorThatWasRegisteredAfterIt) {
  nn::Module model;
  const Tensor table = model.register_parameter("table", ones({2, 4}, {.device = device}));
  const Tensor matrix = model.register_parameter("matrix", ones({4, 4}, {.device = device}));
  const Tensor scale = model.register_parameter("scale", ones(4, {.device = device}));
  std::vector<size_t> reduced;
  const dist::GradientAverager averager(
      model, {.bucket_bytes = 1, .before_reduction = [&](size_t bytes) { reduced.push_back(bytes); }});
  (table * scale).matmul(matrix).sum().backward();
  EXPECT_EQ(reduced, (std::vector{matrix.nbytes(), scale.nbytes(), table.nbytes()}));
}

TEST_F(OnEachRank, ParametersMayBeUnusedFrozenOrThawed) {
  nn::Module model;
  const Tensor by_all = model.register_parameter("by_all", ones({3}, {kBFloat16, device}));
  const Tensor by_last = model.register_parameter("by_last", ones({5}, {.device = device}));
  const Tensor by_none = model.register_parameter("by_none", ones({7}, {.device = device}));
  const Tensor thawed = model.register_parameter("thawed", ones({2}, {.device = device}), false);
  const dist::GradientAverager averager(model);
  const auto backward = [&] {
    model.zero_grad();
    const Tensor loss = by_all.sum() + (thawed * (rank * 2)).sum();
    (rank == ranks - 1 ? loss + by_last.sum() * ranks : loss).backward();
  };
  backward();
  EXPECT_EQ(floats(by_all.grad()), Floats(3, 1));
  EXPECT_EQ(floats(by_last.grad()), Floats(5, 1));
  EXPECT_FALSE(by_none.grad().defined() || thawed.grad().defined());
  thawed.requires_grad_();
  backward();
  EXPECT_EQ(floats(thawed.grad()), Floats(2, static_cast<float>(ranks - 1)));
}

// As the manual has it. Rank r has r rows, so rank 0 has none.
TEST_F(OnEachRank, UnevenBatchesCountByTheirSamples) {
  const dist::DistributedDataParallel model(make_tower(device), kSmallBuckets);
  const Tensor all = rows(ranks * (ranks - 1) / 2, 2);
  const double mean_count = dist::all_reduce(rank, ReduceOp::AVG);
  if (rank > 0) {
    (model(all.narrow(0, rank * (rank - 1) / 2, rank)).square().mean() * (rank / mean_count)).backward();
  } else {
    model.reduce_gradients();
  }
  expect_gradients(*model.module, local_gradients(*model.module, model(all).square().mean()));
}

TEST_F(OnEachRank, BuffersFollowRankZero) {
  for (const bool broadcasts : {true, false}) {
    nn::Sequential net(nn::Conv2d(3, 5, 3), nn::BatchNorm2d(5));
    net->to(device);
    const Tensor constant = net->register_buffer("constant", randn({6, 6, 1}).to(device));
    const dist::DistributedDataParallel model(net, {.broadcast_buffers = broadcasts});
    const Tensor loss = (model(randn({2, 3, 8, 8}).to(device)).mean(1) * constant.squeeze()).sum();
    const std::vector<std::string> own = bits(net->buffers());
    loss.backward();
    EXPECT_EQ(bits(net->buffers()) == own, rank == 0 || !broadcasts);
    expect_alike_on_all_ranks(broadcasts ? net->buffers() : Tensors{constant});
  }
}

TEST_F(OnEachRank, TheBitsDependOnNoRanksBudgetNorOnSharding) {
  const std::vector<std::string> expected = train(false, 5);
  const size_t peak = stats(device).peak_bytes;
  EXPECT_EQ(stats(device).evictions, 0U);

  const size_t budget = peak - peak / (5 + 2 * static_cast<size_t>(rank));
  set_budget(device, budget);
  context->debug().modelled_costs = true;
  EXPECT_EQ(train(false, 5), expected);
  EXPECT_GT(stats(device).planned_ops, 0U);
  EXPECT_GT(stats(device).recomputations, 0U);

  set_host_budget(device, 20 * kModelBytes);
  set_budget(device, rank % 2 == 0 ? 3 * kModelBytes / 2 : 2 * kModelBytes);
  EXPECT_EQ(train(true, 5), expected);
  EXPECT_GT(stats(device).offloads, 0U);
}

TEST_F(OnEachRank, EachRankKeepsItsShareOfTheState) {
  const dist::DistributedDataParallel model(make_tower(device));
  optim::SGD sgd(model->parameters(), {.momentum = 0.9});
  const auto step = [&] {
    model(own_rows(2, 3)).sum().backward();
    sgd.step();
    size_t bytes = 0;
    for (const auto& item : sgd.state_dict()) bytes += item.value().nbytes();
    return static_cast<double>(bytes);
  };
  const double whole = step();
  dist::shard_state(sgd);
  const double own = step();
  EXPECT_EQ(dist::all_reduce(own), whole);
  EXPECT_LT(own, whole / ranks + kWeightBytes);
  EXPECT_TRUE(
      has(error_of([&] { save_checkpoint("partial", *model.module, sgd, {}); }), "distributed::save_checkpoint"));
  EXPECT_TRUE(
      has(error_of([&] { dist::save_checkpoint("no/folder", *model.module, sgd, {}); }), "cannot write no/folder"));
}

TEST_F(OnEachRank, ACheckpointIsTheSameShardedOrNotAndResumesToTheSameBits) {
  train(true, 2, "sharded");
  train(false, 2, "whole");
  const TensorFile sharded = load_safetensors("sharded");
  const TensorFile whole = load_safetensors("whole");
  EXPECT_EQ(sharded.tensors.keys(), whole.tensors.keys());
  EXPECT_EQ(bits(sharded.tensors.values()), bits(whole.tensors.values()));
  const std::vector<std::string> unbroken = train(false, 3);
  EXPECT_EQ(train(false, 3, "sharded"), unbroken);
  EXPECT_EQ(train(true, 3, "whole"), unbroken);
}

TEST_F(OnEachRank, DifferentModelsAreRefusedByAll) {
  const nn::Linear layer(4, rank == 1 ? 3 : 2);
  EXPECT_TRUE(has(error_of([&] { const dist::GradientAverager averager(*layer); }),
                  "rank 1 has the parameter weight as float32[3, 4] on cpu, where rank 0 has the parameter weight as "
                  "float32[2, 4]"));
}

TEST_F(OnEachRank, AFailedPassLeavesTheWrapperUsable) {
  const dist::DistributedDataParallel model(make_tower(device), kSmallBuckets);
  const Tensor x = own_rows(4, 4).clone().requires_grad_();
  const unsigned hook = x.register_hook([&](const Tensor& /*grad*/) {
    const AutoGradMode with_grad(true);
    model(x.detach()).sum().backward();
  });
  EXPECT_TRUE(has(error_of([&] { model(x).square().mean().backward(); }), "no_sync"));
  x.remove_hook(hook);
  model->zero_grad();
  model(x).square().mean().backward();
  expect_gradients(*model.module, local_gradients(*model.module, model(rows(int64_t{4} * ranks, 4)).square().mean()));
}

// These end the job, and the script checks how.
TEST_F(OnEachRank, DISABLED_OneRankEndsEarly) {
  if (rank != 1) dist::all_reduce(ones({1}, {.device = device})).cpu();
}

TEST_F(OnEachRank, DISABLED_OneRankHangs) {
  if (rank == 1) std::this_thread::sleep_for(std::chrono::hours(1));
  dist::barrier();
}

// Not even its thread for the other ranks goes on, as when its machine is lost.
TEST_F(OnEachRank, DISABLED_OneRankFreezes) {
  dist::barrier();
  if (rank == 1) std::ignore = std::raise(SIGSTOP);
}

// This one must not end the job, though it takes longer than the timeout.
TEST_F(OnEachRank, DISABLED_OneRankWorksOnAlone) {
  EXPECT_EQ(dist::all_reduce(1.0), ranks);
  if (rank == 0) std::this_thread::sleep_for(std::chrono::seconds(5));
}

}  // namespace
}  // namespace remat::testing

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  const std::chrono::seconds timeout(argc > 1 ? std::stoi(argv[1]) : 300);
  return remat::distributed::run([] { return RUN_ALL_TESTS(); }, timeout);
}
