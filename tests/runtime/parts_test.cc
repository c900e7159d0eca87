// Deferred values, and the programs that compute them in parts, on a toy op: the sum of its operands, times three.
#include <remat/runtime/engine/engine.h>
#include <remat/runtime/fusion/fused_part.h>

#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "support/device_test.h"

namespace remat::internal {
namespace {

using Elements = std::vector<uint32_t>;

std::vector<int64_t> positions_of(const View& view) {
  std::vector<int64_t> positions{view.offset};
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    for (const int64_t outer : std::exchange(positions, {})) {
      for (int64_t i = 0; i < view.sizes[dim]; ++i) positions.push_back(outer + i * view.strides[dim]);
    }
  }
  return positions;
}

using Operands = std::vector<std::pair<const Elements*, View>>;

void write_sum(const Operands& operands, uint32_t factor, Elements& to, const View& to_view) {
  const std::vector<int64_t> targets = positions_of(to_view);
  Elements sums(targets.size());
  for (const auto& [from, view] : operands) {
    const std::vector<int64_t> sources = positions_of(view);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += from->at(sources.at(i));
  }
  for (size_t i = 0; i < sums.size(); ++i) to.at(targets[i]) = factor * sums[i];
}

struct ToyStep final : Elementwise {
  const char* name() const override { return "toy"; }
  Formula formula() const override { return {}; }
};

// Step by step, each into a dense tensor of its own.
void run_chain(const Chain& chain, const Operands& loads, Elements& to) {
  const Chain::Pass& pass = chain.passes.at(0);
  const View dense = view_of(contiguous_spec(pass.stores.at(0).spec.sizes, kFloat32));
  std::deque<Elements> results;
  for (const Chain::Step& step : pass.steps) {
    Operands operands;
    for (const int source : step.operands) {
      operands.push_back(step.op != nullptr ? std::pair(&results.at(source), dense)
                                            : std::pair(loads.at(source).first, view_of(step.spec)));
    }
    write_sum(operands, step.op != nullptr ? 3 : 1, results.emplace_back(dense.count()), dense);
  }
  write_sum({{&results.at(pass.stores[0].step), dense}}, 1, to, view_of(pass.stores[0].spec));
}

struct ToyOp final : FusibleSplitOp {
  std::shared_ptr<const SplitOp> with_split(const Split& other) const override {
    auto copy = std::make_shared<ToyOp>(*this);
    copy->split = other;
    return copy;
  }
};

// Keeps each value's true elements beside it.
class ToyProgram {
 public:
  static constexpr int64_t kSide = 24;
  static constexpr size_t kBytes = kSide * kSide * sizeof(uint32_t);
  static View whole() { return {{kSide, kSide}, {kSide, 1}}; }

  Value* constant(uint32_t first) {
    Value* value = engine.allocate(kBytes, "constant");
    Elements& elements = truth[value] = Elements(kSide * kSide);
    std::iota(elements.begin(), elements.end(), first);
    return value;
  }

  // With `is_write`, it changes the first view in place. Null if no split has parts of that size.
  Value* defer(const std::vector<std::pair<Value*, View>>& operands, bool is_write, size_t part_bytes,
               bool fuses = false) {
    auto op = std::make_shared<ToyOp>();
    std::vector<Value*> inputs;
    Operands truths;
    for (const auto& [value, view] : operands) {
      op->inputs.push_back(inputs.size());
      op->split.tensors.push_back({view, sizeof(uint32_t), inputs.emplace_back(value)->is_deferred});
      truths.emplace_back(&truth.at(value), view);
    }
    const View result = is_write ? operands[0].second : whole();
    op->split.tensors.push_back({result, sizeof(uint32_t)});
    op->split.operand_count = operands.size();
    if (is_write) op->split.written = 0;
    for (const int64_t dim : {0, 1}) op->split.axes.push_back({result.sizes[dim], Extents(operands.size() + 1, dim)});
    op->unsplit = op->split;
    if (fuses && result.count() == kSide * kSide) {
      Term::Operands seen;
      for (const auto& [value, view] : operands) seen.push_back({value, spec_of(view, kFloat32)});
      op->term = std::make_shared<Term>(spec_of(result, kFloat32), std::make_shared<ToyStep>(), seen);
    }
    op->split.join_axes(op->fuses());
    std::vector<Split> splits = candidate_splits(op->split, {part_bytes, kBytes / 2, 1000, 0, 1, true, false});
    if (splits.empty()) splits = candidate_splits(op->split, {part_bytes, kBytes / 2, 1000, 0, 1, true, true});
    if (splits.empty()) return nullptr;
    op->split = splits[0];

    Elements elements = is_write ? truth.at(inputs[0]) : Elements(kSide * kSide);
    write_sum(truths, 3, elements, result);
    Value* output =
        engine.defer({.task = std::make_unique<DeferredTask>(op), .inputs = inputs, .output_bytes = {&kBytes, 1}})[0];
    truth[output] = std::move(elements);
    return output;
  }

  Elements compute(Value* value, size_t across_bytes = 0) {
    using Kind = Program::Instruction::Kind;
    const Program program = make_program({&value, 1}, true, across_bytes).value();
    Elements output(value->bytes / sizeof(uint32_t));
    std::map<size_t, Elements> buffers;
    const auto elements_at = [&](const Program::Place& place) -> Elements& {
      if (place.kind == Program::Place::Kind::kInput) return truth.at(program.inputs[place.index]);
      return place.kind == Program::Place::Kind::kOutput ? output : buffers.at(place.index);
    };
    for (const Program::Instruction& instruction : program.instructions) {
      const Program::Place& to = instruction.to.empty() ? instruction.from[0] : instruction.to[0];
      const bool is_run = instruction.kind == Kind::kRun;
      if (instruction.kind == Kind::kAllocate || (is_run && !instruction.to.empty()))
        buffers[to.index] = Elements(to.view.span().end, UINT32_MAX);
      Operands operands;
      for (const Program::Place& from : instruction.from) operands.emplace_back(&elements_at(from), from.view);
      if (instruction.kind == Kind::kFused) {
        run_chain(chain_of(instruction), operands, elements_at(to));
      } else if (instruction.kind != Kind::kAllocate) {
        write_sum(operands, is_run ? 3 : 1, elements_at(to), to.view);
      }
      size_t held_bytes = 0;
      for (const auto& [index, buffer] : buffers) held_bytes += buffer.size() * sizeof(uint32_t);
      EXPECT_LE(held_bytes, program.workspace_bytes);
      for (const size_t buffer : instruction.frees) buffers.erase(buffer);
      runs += is_run ? 1 : 0;
      chains += instruction.kind == Kind::kFused ? 1 : 0;
      copies += instruction.kind == Kind::kCopy ? 1 : 0;
    }
    EXPECT_TRUE(buffers.empty());
    return output;
  }

  Memory memory;
  Engine engine{memory, 64 * kBytes};
  std::map<const Value*, Elements> truth;
  size_t runs = 0;
  size_t chains = 0;
  size_t copies = 0;
};

// Of the given sizes, somewhere in a toy tensor or its transpose.
View random_view(std::mt19937_64& random, const Extents& sizes) {
  View view = ToyProgram::whole();
  if (random() % 4 == 0) std::swap(view.strides[0], view.strides[1]);
  for (const size_t dim : {0, 1}) {
    const auto first = static_cast<int64_t>(random() % (ToyProgram::kSide - sizes[dim] + 1));
    view = view.narrowed(dim, {first, first + sizes[dim]});
  }
  return view;
}

TEST(Parts, ProgramsGiveTheElementsOfRandomChains) {
  size_t computed = 0;
  size_t chains = 0;
  for (uint64_t seed = 0; seed < 120; ++seed) {
    std::mt19937_64 random(seed);
    ToyProgram toy;
    std::vector<Value*> values{toy.constant(1), toy.constant(1000)};
    for (int i = 0; i < 5; ++i) {
      const bool is_write = random() % 3 == 0;
      const bool is_whole = random() % 3 == 0;
      const auto side = [&] {
        return is_write && !is_whole ? 2 + static_cast<int64_t>(random() % 23) : ToyProgram::kSide;
      };
      const Extents sizes{side(), side()};
      Value* other = values[random() % values.size()];
      const std::vector operands{std::pair(values.back(), random_view(random, sizes)),
                                 std::pair(other, random_view(random, sizes))};
      const bool fuses = seed % 2 == 1 && random() % 3 > 0;
      Value* made = toy.defer(operands, is_write, size_t{64} << random() % 5, fuses);
      if (made != nullptr) values.push_back(made);
    }
    if (!values.back()->is_deferred) continue;
    for (const size_t across_bytes : {0U, 256U, 1024U})
      EXPECT_EQ(toy.compute(values.back(), across_bytes), toy.truth.at(values.back())) << "seed " << seed;
    ++computed;
    chains += toy.chains;
  }
  EXPECT_GT(computed, 100U);
  EXPECT_GT(chains, 1000U);
}

TEST(Parts, ElementwiseOpsRunAsOneKernelForEachPartOfTheirReader) {
  ToyProgram toy;
  const View whole = ToyProgram::whole();
  Value* product = toy.defer({{toy.constant(1), whole}}, false, 384);
  Value* x = product;
  for (int step = 0; step < 5; ++step) x = toy.defer({{x, whole}, {product, whole}}, step == 3, 192, true);
  const size_t parts = DeferredTask::op_of(*product)->split.part_count();
  Value* reader = toy.defer({{x, whole}}, false, 384);
  EXPECT_EQ(toy.compute(reader), toy.truth.at(reader));
  EXPECT_EQ(toy.chains, parts);
  EXPECT_EQ(toy.runs, 2 * parts);
  EXPECT_EQ(toy.copies, parts);  // of the reader's results
}

TEST(Parts, TwoReadersShareAFusedPart) {
  ToyProgram toy;
  const View whole = ToyProgram::whole();
  Value* x = toy.constant(1);
  for (int layer = 0; layer < 12; ++layer) {
    Value* left = toy.defer({{x, whole}}, false, 384);
    Value* right = toy.defer({{x, whole}}, false, 384);
    x = toy.defer({{left, whole}, {right, whole}}, false, 384, true);
  }
  EXPECT_EQ(toy.compute(x), toy.truth.at(x));
  const size_t readers_parts = DeferredTask::op_of(*x->producer->inputs[0].value)->split.part_count();
  EXPECT_LE(toy.chains, 13 * readers_parts);
}

TEST(Parts, AResidualChainRunsEachPartOnce) {
  ToyProgram toy;
  const View whole = ToyProgram::whole();
  Value* x = toy.constant(1);
  size_t parts = 0;
  for (int layer = 0; layer < 10; ++layer) {
    Value* branch = toy.defer({{x, whole}}, false, 512);
    x = toy.defer({{branch, whole}, {x, whole}}, false, 128);
    for (const Value* made : {branch, x}) parts += DeferredTask::op_of(*made)->split.part_count();
  }
  EXPECT_EQ(toy.compute(x), toy.truth.at(x));
  EXPECT_EQ(toy.runs, parts);
}

TEST(Parts, AChainOfTransposesRunsEachPartOnceIfItMayGoAcross) {
  ToyProgram toy;
  const View transposed{ToyProgram::whole().sizes, {1, ToyProgram::kSide}};
  Value* x = toy.defer({{toy.constant(1), ToyProgram::whole()}}, false, ToyProgram::kBytes / 3);
  for (int layer = 0; layer < 3; ++layer) x = toy.defer({{x, transposed}}, false, 0);
  const size_t parts = DeferredTask::op_of(*x)->split.part_count();
  EXPECT_EQ(toy.compute(x), toy.truth.at(x));
  EXPECT_GT(std::exchange(toy.runs, 0), 4 * parts * parts);
  EXPECT_EQ(toy.compute(x, ToyProgram::kBytes), toy.truth.at(x));
  EXPECT_EQ(toy.runs, 4 * parts);
}

TEST(Parts, DeferredValuesTakeNoRoomAndKeepWhatTheyRead) {
  ToyProgram toy;
  Engine& engine = toy.engine;
  Value* input = toy.constant(1);
  Value* first = toy.defer({{input, ToyProgram::whole()}}, false, 256);
  Value* second = toy.defer({{first, ToyProgram::whole()}}, false, 256);
  engine.release(input);
  engine.release(first);
  EXPECT_EQ(engine.arena().used_bytes(), ToyProgram::kBytes);
  EXPECT_TRUE(input->live);

  // Once the first has been computed, nothing needs its input.
  Value* computed = toy.constant(2);
  engine.replace(first, computed);
  EXPECT_EQ(second->producer->inputs[0].value, computed);
  EXPECT_EQ(engine.lineage().value_count(), 2U);
  engine.release(second);
  EXPECT_EQ(engine.lineage().value_count() + engine.lineage().recipe_count() + engine.live_bytes(), 0U);
  EXPECT_FALSE(engine.has_deferred_values());
}

TEST(Parts, AWriteKeepsTheOldBytesForADeferredValue) {
  ToyProgram toy;
  Value* weight = toy.constant(1);
  const Value* deferred = toy.defer({{weight, ToyProgram::whole()}}, false, 256);
  toy.engine.make_writable({&weight, 1});
  EXPECT_TRUE(deferred->is_deferred);
  EXPECT_EQ(weight->readers, nullptr);
  EXPECT_EQ(toy.engine.counters().preserved_bytes, ToyProgram::kBytes);
}

}  // namespace
}  // namespace remat::internal
