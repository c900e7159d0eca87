#include <remat/ops/convolution/tuning_file.h>

#include <absl/strings/str_join.h>

#include <thread>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using internal::AlgorithmReport;
using internal::AlgorithmSearch;
using internal::TuningFile;
using internal::TuningKey;

const std::vector<AlgorithmReport> kAlgorithms{{4, "hungry", 4 * kMiB, 100'000},
                                               {5, "slow", 0, 250'000},
                                               {6, "fair", 2 * kMiB, 150'000},
                                               {7, "lean", kMiB, 151'000}};

TEST(AlgorithmChoice, TakesTheFastestWithinTheLimitOrOneAsFastAndLeaner) {
  EXPECT_EQ(internal::choose_algorithm(kAlgorithms, 4 * kMiB), 0U);
  EXPECT_EQ(internal::choose_algorithm(kAlgorithms, 3 * kMiB), 3U);
  EXPECT_EQ(internal::choose_algorithm(kAlgorithms, kKiB), 1U);
}

TEST(AlgorithmChoice, TheSearchThatAJobAgreesOnReplacesAStoredOne) {
  const TuningKey key{"card", "libraries", "problem"};
  const AlgorithmSearch first{kAlgorithms, 0};
  const AlgorithmSearch second{kAlgorithms, 3};
  EXPECT_EQ(internal::agreed_search(key, second), std::nullopt);
  internal::set_tuning_arbiter([](const std::string& name, const std::string& text) {
    static std::map<std::string, std::string> proposals;
    return proposals.try_emplace(name, text).first->second;
  });
  EXPECT_EQ(internal::agreed_search(key, first), first);
  EXPECT_EQ(internal::agreed_search(key, second), first);
  EXPECT_EQ(internal::agreed_search({"card", "libraries", "another"}, second), second);
  internal::set_tuning_arbiter(nullptr);

  const TemporaryFolder folder;
  const auto opened = [&] { return TuningFile(folder.path("plans"), [](const std::string& text) { FAIL() << text; }); };
  opened().store(key, second);
  opened().replace(key, first);
  const std::string replaced = folder.read("plans");
  opened().replace(key, first);
  EXPECT_EQ(folder.read("plans"), replaced);
  EXPECT_EQ(opened().find(key), first);
}

TEST(AlgorithmChoice, WithoutTimingsTakesTheFirstThatFitsOrElseTheSmallest) {
  const std::vector<AlgorithmReport> algorithms{{0, "a", 900, {}}, {1, "b", 500, {}}, {2, "c", 300, {}}};
  EXPECT_EQ(internal::choose_algorithm(algorithms, 600), 1U);
  EXPECT_EQ(internal::choose_algorithm(algorithms, 0), 2U);
}

TEST(AlgorithmChoice, SaysWhatTheLimitCosts) {
  EXPECT_FALSE(internal::describe_lost_speed({kAlgorithms, 0}));
  EXPECT_TRUE(
      has_parts(internal::describe_lost_speed({kAlgorithms, 3}).value_or(""), {"4194304 bytes", "costs 51.0 us"}));
  const AlgorithmSearch untimed{{{0, "hungry", kMiB, {}}, {1, "lean", 0, 5}}, 1};
  EXPECT_TRUE(has_parts(internal::describe_lost_speed(untimed).value_or(""), {"1048576 bytes", "not timed"}));
}

class TuningFileTest : public ::testing::Test {
 protected:
  TuningFile open(const std::string& name = "plans") {
    return {folder.path(name), [this](const std::string& message) { warnings.push_back(message); }};
  }

  void expect_warnings(const std::vector<std::string>& parts) {
    ASSERT_EQ(warnings.size(), parts.size()) << absl::StrJoin(warnings, "\n");
    for (size_t i = 0; i < parts.size(); ++i) EXPECT_TRUE(has_parts(warnings[i], {folder.path(), parts[i]}));
  }

  const TemporaryFolder folder;
  const TuningKey key{"card \"A\"", "cuDNN 1", "conv2d of [1]"};
  const TuningKey other_key{key.card, key.libraries, "conv2d of [2]"};
  const AlgorithmSearch search{kAlgorithms, 3};
  const AlgorithmSearch rival{{{0, "untimed", 0, {}}}, 0};
  std::vector<std::string> warnings;
};

TEST_F(TuningFileTest, KeepsSearchesApartByCardAndProblem) {
  open("new/folder/plans").store(key, search);
  TuningFile later = open("new/folder/plans");
  EXPECT_EQ(later.find(key), search);
  EXPECT_FALSE(later.find(other_key));
  EXPECT_FALSE(later.find({"card B", key.libraries, key.problem}));
  expect_warnings({});
}

TEST_F(TuningFileTest, VersionOneStaysReadable) {
  folder.write("plans", R"({"format":"remat-plans","version":1})"
                        "\r\n\n"
                        R"({"card":"c","libraries":"l","problem":"p","chosen":0,"later":1,)"
                        R"("engines":[{"index":0,"name":"untimed","workspace_bytes":0,"ns":null}]})"
                        "\n");
  EXPECT_EQ(open().find({"c", "l", "p"}), rival);
  expect_warnings({});
}

TEST_F(TuningFileTest, TheFirstToStoreDecides) {
  TuningFile first = open();
  TuningFile second = open();
  EXPECT_FALSE(second.find(key));
  EXPECT_EQ(first.store(key, search), search);
  EXPECT_EQ(second.store(key, rival), search);
}

TEST_F(TuningFileTest, ThreadsWithAFileEachAgreeAndLoseNothing) {
  constexpr int kProblems = 40;
  std::array<std::vector<AlgorithmSearch>, 3> standing;
  {
    std::vector<std::jthread> writers;
    writers.reserve(standing.size());
    for (size_t writer = 0; writer < standing.size(); ++writer) {
      writers.emplace_back([&, writer] {
        TuningFile file(folder.path("plans"), [](const std::string& message) { ADD_FAILURE() << message; });
        for (int i = 0; i < kProblems; ++i)
          standing[writer].push_back(file.store({"c", "l", std::to_string(i)}, {kAlgorithms, writer}));
      });
    }
  }
  EXPECT_EQ(standing[0], standing[1]);
  EXPECT_EQ(standing[0], standing[2]);
  TuningFile later = open();
  for (size_t i = 0; i < kProblems; ++i) EXPECT_EQ(later.find({"c", "l", std::to_string(i)}), standing[0][i]);
}

TEST_F(TuningFileTest, AnotherLibraryVersionIsStaleButKept) {
  open().store(key, search);
  const TuningKey upgraded{key.card, "cuDNN 2", key.problem};
  TuningFile file = open();
  EXPECT_FALSE(file.find(upgraded));
  expect_warnings({"stale under cuDNN 2"});
  file.store(upgraded, rival);
  EXPECT_EQ(open().find(key), search);
  EXPECT_EQ(open().find(upgraded), rival);
}

TEST_F(TuningFileTest, ARejectedSearchIsReplaced) {
  open().store(key, search);
  TuningFile file = open();
  ASSERT_TRUE(file.find(key));
  file.reject(key);
  EXPECT_EQ(file.store(key, rival), rival);
  EXPECT_EQ(open().find(key), rival);
  expect_warnings({"do not offer"});
}

TEST_F(TuningFileTest, ACutOffFileKeepsItsWholeLinesAndHeals) {
  open().store(key, search);
  const size_t first_end = folder.read("plans").size();
  open().store(other_key, search);
  const std::string whole = folder.read("plans");
  for (size_t length = 1; length < whole.size(); length += 13) {
    folder.write("plans", whole.substr(0, length));
    TuningFile file = open();
    EXPECT_EQ(file.find(key).has_value(), length >= first_end);
    EXPECT_EQ(file.store(other_key, rival), rival);
    warnings.clear();
    EXPECT_EQ(open().find(other_key), rival);
    expect_warnings({});
  }
}

TEST_F(TuningFileTest, DamageIsIgnoredWithAWarningAndACopy) {
  const std::string header = "{\"format\":\"remat-plans\",\"version\":1}\n";
  for (const std::string& text :
       {std::string("my notes\n"), std::string(999, '\0'), header + "[1]\n", header + std::string(99'999, '[') + "\n",
        header + R"({"card":"c","libraries":"l","problem":"p","chosen":0,"engines":[]})" + "\n"}) {
    std::filesystem::remove(folder.path("plans.damaged"));
    folder.write("plans", text);
    warnings.clear();
    EXPECT_FALSE(open().find({"c", "l", "p"}));
    expect_warnings({"damaged"});
    EXPECT_EQ(folder.read("plans.damaged"), text);
  }
}

TEST_F(TuningFileTest, AFileThatCannotServeIsLeftAlone) {
  for (const auto& [text, reason] :
       {std::pair<std::string, std::string>{"{\"format\":\"remat-plans\",\"version\":2}\n?", "version 2"},
        {std::string(TuningFile::kLargestBytes + 1, '\n'), "limit"}}) {
    folder.write("plans", text);
    warnings.clear();
    TuningFile file = open();
    EXPECT_FALSE(file.find(key));
    EXPECT_EQ(file.store(key, search), search);
    expect_warnings({reason});
    EXPECT_TRUE(folder.read("plans") == text);
  }
  warnings.clear();
  EXPECT_EQ(open("plans/below").store(key, search), search);
  EXPECT_EQ(open("").store(key, search), search);
  expect_warnings({"cannot open", "not a regular file"});
}

class ConvTuning : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(On, ConvTuning, ::testing::Values(kCUDA), device_type_name);

TEST_P(ConvTuning, SearchesOnceForBothDevicesAndKeepsNoScratch) {
  const TemporaryFolder folder;
  set_plan_cache(folder.path("plans"));
  set_conv_tuning(true);
  const Tensor images = randn({8, 32, 19, 19}).to(kBFloat16).contiguous(MemoryFormat::ChannelsLast);
  expect_as_plain([&](Device device) {
    const Tensor x = images.to(device).requires_grad_();
    const Tensor wide = randn({32, 32, 3, 3}).to(device, kBFloat16).requires_grad_();
    const Tensor pointwise = randn({32, 32, 1, 1}).to(device, kBFloat16).requires_grad_();
    const Tensor y = conv2d(conv2d(x, pointwise), wide, {}, 1, 1) * x;
    y.backward(y.detach());
    return Tensors{y, x.grad(), wide.grad(), pointwise.grad()};
  });
  const auto searches = [](Device device) {
    for (const OpStats& op : stats(device).ops) {
      if (op.name == "conv_search") return op.runs;
    }
    return uint64_t{0};
  };
  EXPECT_EQ(searches(plain), 6U);
  EXPECT_EQ(searches(remat), 0U);
  EXPECT_EQ(stats(plain).resident_bytes, 0U);
  const std::string stored = folder.read("plans");
  EXPECT_EQ(std::count(stored.begin(), stored.end(), '\n'), 7);
  EXPECT_TRUE(has_parts(stored, {"cuDNN 9", "accumulating", "cublaslt_", "cudnn_"}));
}

// Adding up a long sum in parallel parts is far faster, and needs a workspace.
TEST_P(ConvTuning, SaysWhatAWorkspaceLimitCosts) {
  set_conv_tuning(true);
  set_conv_workspace_limit(0);
  // The second device takes the first one's algorithm, with no search of its own.
  for (const Device device : {remat, plain}) {
    const Tensor x = randn({64, 64, 56, 56}, {.dtype = kBFloat16, .device = device});
    conv2d(x, randn({64, 64, 1, 1}).to(device, kBFloat16).requires_grad_()).backward(x);
    EXPECT_TRUE(has_parts(absl::StrJoin(stats(device).notes, "\n"),
                          {"conv2d_weight_grad of [64, 64, 56, 56]", "wanted a workspace of", "which costs"}));
  }
}

}  // namespace
}  // namespace remat::testing
