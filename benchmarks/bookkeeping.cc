// The engine's own time, with no kernels.
#include <benchmark/benchmark.h>
#include <remat/runtime/account/labels.h>
#include <remat/runtime/planning/player.h>
#include <remat/runtime/planning/policy.h>

#include <deque>

namespace remat::internal {
namespace {

constexpr size_t kLayerBytes = size_t{1} << 20U;

// Forward keeps every layer's output; backward reads each once more. Sizes vary, as they do in a network.
Step training_step(uint32_t layers) {
  Step step;
  const auto op = [&](std::initializer_list<uint32_t> inputs, uint32_t layer) {
    Step::Event& event = step.add_event(Step::Kind::kRun);
    event.replayable = true;
    event.cost_ns = 1e4 * (1 + layer % 3);
    for (const uint32_t input : inputs) step.add_input(input);
    return step.add_output(kLayerBytes * (1 + layer % 4));
  };
  const auto release = [&](uint32_t value) {
    step.add_event(Step::Kind::kRelease);
    step.add_input(value);
  };
  op({}, 0);
  for (uint32_t layer = 1; layer < layers; ++layer) op({layer - 1}, layer);
  uint32_t grad = op({layers - 1}, 0);
  for (uint32_t layer = layers; layer-- > 0;) {
    release(std::exchange(grad, op({grad, layer}, layer)));
    release(layer);
  }
  release(grad);
  return step;
}

// The arguments are the layers, and the budget in percent of the peak.
void steps(benchmark::State& state, const char* policy_name) {
  const auto layers = static_cast<uint32_t>(state.range(0));
  const Step step = training_step(layers);
  Memory memory;
  Engine engine(memory, layers * kLayerBytes * 5 / 2 * static_cast<size_t>(state.range(1)) / 100);
  Labels labels(engine);  // as on a device
  Policy policy(engine);
  policy.set(policy_name);
  policy.plans().set_effort(0.2);
  Player player(engine, step);
  const auto play = [&] {
    for (size_t event = 0; event < step.events.size(); ++event) player.play(event);
  };
  for (int warm_up = 0; warm_up < 2; ++warm_up) play();
  if (const auto search = policy.plans().search_in_progress(); search.valid()) search.wait();
  const Counters before = engine.counters();
  while (state.KeepRunning()) play();
  const auto first_runs = static_cast<double>(state.iterations()) * (2 * layers + 1);
  const auto runs = first_runs + static_cast<double>(engine.counters().recomputations - before.recomputations);
  state.counters["per_op"] = {runs, benchmark::Counter::kIsRate | benchmark::Counter::kInvert};
  state.counters["planned"] = static_cast<double>(engine.counters().planned_stages) / first_runs;
}
BENCHMARK_CAPTURE(steps, no_pressure, "auto")->Args({500, 200})->Args({5'000, 200})->Args({50'000, 200});
BENCHMARK_CAPTURE(steps, on_a_plan, "auto")->Args({500, 40});
BENCHMARK_CAPTURE(steps, online, "dtr")->Args({500, 40})->Args({5'000, 40})->Args({50'000, 40});

// 100,000 live values in chains, half of them resident. Each new one evicts, and the oldest is released.
void eviction_among_many(benchmark::State& state) {
  constexpr size_t kLive = 100'000;
  struct Nothing : Task {
    void run(const Placement& /*placement*/) override {}
  };
  Memory memory;
  Engine engine(memory, kLive * kLayerBytes * 5 / 4);
  Labels labels(engine);
  std::deque<Value*> live;
  size_t made = 0;
  const auto add = [&] {
    const size_t bytes = kLayerBytes * (1 + made % 4);
    const std::span<Value* const> inputs = made % 50 == 0 ? std::span<Value*>() : std::span(&live.back(), 1);
    const double cost_ns = 1e4 * static_cast<double>(1 + made++ % 3);
    live.push_back(engine.execute(
        {.task = std::make_unique<Nothing>(), .inputs = inputs, .output_bytes = {&bytes, 1}, .cost_ns = cost_ns})[0]);
    if (live.size() <= kLive) return;
    engine.release(live.front());
    live.pop_front();
  };
  while (made < 2 * kLive) add();
  const uint64_t before = engine.counters().evictions;
  while (state.KeepRunning()) add();
  state.counters["per_eviction"] = {static_cast<double>(engine.counters().evictions - before),
                                    benchmark::Counter::kIsRate | benchmark::Counter::kInvert};
}
BENCHMARK(eviction_among_many)->Iterations(100'000);

}  // namespace
}  // namespace remat::internal

BENCHMARK_MAIN();
