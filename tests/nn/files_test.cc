#include <remat/nn/files/bounded_json.h>
#include <sys/resource.h>
#include <zlib.h>

#include <csignal>

#include "support/device_test.h"
#include "support/models.h"

namespace remat::testing {
namespace {

using namespace std::string_literals;

std::string safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string gzipped(const TemporaryFolder& folder, const std::string& bytes) {
  gzFile file = gzopen(folder.path("gzip").c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return folder.read("gzip");
}

std::string idx(const std::vector<uint32_t>& sizes, const std::string& data) {
  std::string bytes = "\0\0\x08"s + static_cast<char>(sizes.size());
  for (const uint32_t size : sizes) {
    for (const unsigned shift : {24U, 16U, 8U, 0U}) bytes += static_cast<char>(size >> shift);
  }
  return bytes + data;
}

class Files : public DeviceTest {
 protected:
  const TemporaryFolder folder;
  const std::string path = folder.path("model.safetensors");
};

TEST_P(Files, TensorsOfEveryKindComeBack) {
  TensorFile file{{}, {{"note", "caf\u00e9 \"<b>\""}}};
  for (const DType dtype : {kBool, kUInt8, kBFloat16, kInt64, kFloat32}) {
    file.tensors.insert(dtype_name(dtype), randint(3, {3, 5}, {.device = remat}).to(dtype).t());
  }
  file.tensors.insert("scalar", ones({}));
  file.tensors.insert("empty", ones({0, 2}));
  evict_all(remat);
  save_safetensors(file, path);
  const TensorFile loaded = load_safetensors(path);
  EXPECT_EQ(loaded.metadata, file.metadata);
  EXPECT_EQ(load_metadata(path), file.metadata);
  ASSERT_EQ(loaded.tensors.size(), file.tensors.size());
  for (const auto& [name, tensor] : file.tensors) EXPECT_EQ(bits(loaded.tensors[name]), bits(tensor)) << name;
}

TEST_P(Files, AFailedLoadLeavesTheModelAsItWas) {
  const nn::Sequential model(nn::Linear(2, 3), nn::Linear(3, 4));
  model->to(remat);
  const std::vector<std::string> before = bits(model->parameters());
  save(nn::Sequential(nn::Linear(2, 3), nn::Linear(3, 5)), path);
  EXPECT_ERROR(load(model, path), path, "1.weight", "[5, 3]", "[4, 3]");
  save(nn::Sequential(nn::Linear(2, 3), nn::ReLU(), nn::Linear(3, 4)), path);
  EXPECT_ERROR(load(model, path), path, "missing keys: 1.weight, 1.bias", "unexpected keys: 2.");
  EXPECT_EQ(bits(model->parameters()), before);

  const nn::Sequential other(nn::Linear(2, 3), nn::Linear(3, 4));
  save(other, path);
  load(model, path);
  EXPECT_EQ(bits(model->parameters()), bits(other->parameters()));
}

TEST_P(Files, ACheckpointResumesToTheSameBits) {
  Training unbroken(tiny_resnet(), plain);
  for (int step = 0; step < 4; ++step) {
    if (step == 2) save_checkpoint(path, unbroken.model, unbroken.sgd, {step, {{"batch", "16"}}});
    unbroken.step(16, 16);
  }
  set_budget(remat, stats(plain).peak_bytes * 6 / 10);
  Training resumed(tiny_resnet(), remat);
  EXPECT_ERROR(load_checkpoint(path, resumed.model, resumed.sgd, {{"batch", "8"}}), path, "batch \"16\"", "\"8\"");
  for (int64_t step = load_checkpoint(path, resumed.model, resumed.sgd); step < 4; ++step) resumed.step(16, 16);
  EXPECT_EQ(bits(resumed.state()), bits(unbroken.state()));
  EXPECT_GT(recomputations(), 0U);
}

TEST_P(Files, ACheckpointThatDoesNotFitChangesNothing) {
  Training training(tiny_resnet(), remat);
  training.step(2, 8);
  save_checkpoint(path, training.model, training.sgd, {});
  const TensorFile good = load_safetensors(path);
  training.step(2, 8);
  const auto everything = [&] {
    return std::tuple(bits(training.state()), bits(training.sgd.state_dict().values()), get_rng_state().counter);
  };
  const auto before = everything();
  const auto expect_refusal = [&](const std::string& key, const std::string& value, const std::string& message) {
    TensorFile file = good;
    value.empty() ? void(file.tensors.insert(key, ones(1))) : void(file.metadata[key] = value);
    save_safetensors(file, path);
    EXPECT_ERROR(load_checkpoint(path, training.model, training.sgd), path, message);
    EXPECT_EQ(everything(), before);
  };
  expect_refusal("model.extra", "", "unexpected keys: extra");
  expect_refusal("optimizer.0.exp_avg", "", "0.exp_avg");
  expect_refusal("version", "2", "version 2");
  expect_refusal("format", "pt", "not a checkpoint");
  expect_refusal("rng_counter", "many", "rng_counter");
}

ON_BOTH_DEVICES(Files);

TEST(Safetensors, ADamagedFileIsNamedWithItsFault) {
  const TemporaryFolder folder;
  const auto entry = [](const std::string& name, const std::string& shape, const std::string& offsets) {
    return '"' + name + R"(":{"dtype":"U8","shape":[)" + shape + R"(],"data_offsets":[)" + offsets + "]}";
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "cut off"},
      {"PK\3\4 a zip", "zip"},
      {"version https://example.org/lfs", "Git LFS"},
      {std::string(8, '\x7f'), "limit of 32 MiB"},
      {safetensors("{}", "").substr(0, 9), "cut off within its header"},
      {safetensors("{\"a\":", ""), "not valid JSON"},
      {safetensors("[]", ""), "not a JSON object"},
      {safetensors(std::string(100'000, '['), ""), "nested too deeply"},
      {safetensors(R"({"a":{"dtype":"C64"}})", ""), "C64"},
      {safetensors(R"({"__metadata__":{"a":1}})", ""), "not a string"},
      {safetensors("{" + entry("a", "4", "0,4") + "}", "abc"), "cut off"},
      {safetensors("{" + entry("a", "2", "0,2") + "}", "abc"), "1 bytes after"},
      {safetensors("{" + entry("a", "3", "0,2") + "}", "ab"), "needs 3 bytes"},
      {safetensors("{" + entry("a", "-1", "0,2") + "}", "ab"), "not a size"},
      {safetensors("{" + entry("a", "4294967296,4294967296", "0,0") + "}", ""), "too many elements"},
      {safetensors("{" + entry("a", "1,1,1,1,1,1,1,1,1", "0,1") + "}", "a"), "at most 8"},
      {safetensors("{" + entry("a", "1", "1,2") + "}", "ab"), "gap"},
      {safetensors("{" + entry("a", "2", "0,2") + "," + entry("b", "2", "1,3") + "}", "abc"), "overlaps"},
      {safetensors("{" + entry("a", "1", "0,1") + "," + entry("a", "1", "0,1") + "}", "a"), "twice"}};
  for (const auto& bad : cases)
    EXPECT_ERROR(load_safetensors(folder.write("bad", bad.first)), folder.path("bad"), bad.second);
  EXPECT_ERROR(load_safetensors(folder.path("absent")), "absent", "No such file");
  EXPECT_ERROR(load_safetensors(folder.path()), "directory");
}

TEST(Safetensors, NamesThatAreNotUtf8AreWrittenAsValidJsonAndLoadAgain) {
  const TemporaryFolder folder;
  const std::string path = folder.path("latin");
  nn::Module model;
  const Tensor weight = model.register_parameter("caf\xE9", ones(1));
  optim::SGD sgd(model.parameters());
  const Metadata settings{{"donn\xE9s", "\xE9t\xE9"}};
  save_checkpoint(path, model, sgd, {3, settings});
  EXPECT_TRUE(load_safetensors(path).tensors.contains("model.caf\uFFFD"));
  weight.detach().zero_();
  EXPECT_EQ(load_checkpoint(path, model, sgd, settings), 3);
  EXPECT_EQ(floats(weight), Floats{1});

  model.register_parameter("caf\xE8", ones(1));
  EXPECT_ERROR(save(model, path), path, "caf\uFFFD", "twice", "not UTF-8");
  EXPECT_TRUE(load_safetensors(path).metadata.contains("position"));
}

// Work that is quadratic in the number of entries would take many minutes here.
TEST(Safetensors, AHeaderMayHaveVeryManyEntries) {
  constexpr size_t kEntries = 200'000;
  std::string text = "{";
  for (size_t i = 0; i < kEntries; ++i) text += '"' + std::to_string(i) + "\":{},";
  text.back() = '}';
  EXPECT_EQ(internal::parse_bounded_json(text, 2, "it").size(), kEntries);
}

TEST(Safetensors, AFailedWriteLeavesTheOldFile) {
  const TemporaryFolder folder;
  const std::string path = folder.write("weights", "the old file");
  const nn::Linear model(100, 100);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tiny{1000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tiny);
  const std::string message = error_of([&] { save(model, path); });
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_TRUE(has_parts(message, {path, "File too large"}));
  EXPECT_EQ(folder.read("weights"), "the old file");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  EXPECT_ERROR(save(model, folder.path("absent/weights")), "absent/weights", "No such file");
}

TEST(Safetensors, SavingThroughALinkKeepsTheLink) {
  const TemporaryFolder folder;
  std::filesystem::create_symlink(folder.write("real", "old"), folder.path("link"));
  save(nn::Linear(1, 1), folder.path("link"));
  EXPECT_TRUE(std::filesystem::is_symlink(folder.path("link")));
  EXPECT_EQ(load_safetensors(folder.path("real")).tensors.size(), 2U);
}

TEST(Idx, ReadsAFolderHoweverItWasUnpacked) {
  const std::string images = idx({2, 1, 3}, "abcdef");
  for (const std::string name : {"train-images-idx3-ubyte", "train-images-idx3-ubyte.gz", "train-images.idx3-ubyte",
                                 "train-images-idx3-ubyte/train-images-idx3-ubyte", "raw/TRAIN-IMAGES-IDX3-UBYTE.GZ"}) {
    for (const bool compressed : {false, true}) {
      const TemporaryFolder folder;
      folder.write(name, compressed ? gzipped(folder, images) : images);
      folder.write("train-labels-idx1-ubyte", idx({2}, "\x07\x01"));
      const data::LabelledImages read = data::read_mnist(folder.path(), data::Split::kTrain);
      EXPECT_EQ(bits(read.images), bits(arange('a', 'g').to(kUInt8).view({2, 1, 1, 3}))) << name;
      EXPECT_EQ(bits(read.labels), bits(tensor({7, 1})));
    }
  }
}

TEST(Idx, ADamagedFileIsNamedWithItsFault) {
  const TemporaryFolder folder;
  const std::string whole = gzipped(folder, idx({1000}, std::string(1000, 'x')));
  std::string flipped = whole;
  flipped[whole.size() - 6] ^= 1;
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "cut off"},
      {"<html>Not found</html>", "not an IDX file"},
      {"\0\0\x0d\x01"s, "element type"},
      {"\0\0\x08\x09"s, "9 dimensions"},
      {idx({2, 2}, "").substr(0, 10), "cut off within its header"},
      {idx({2, 2}, "abc"), "cut off"},
      {idx({2, 2}, "abcde"), "more data"},
      {idx({60'000, 1000, 1000}, "a"), "limit of 2 GiB"},
      {idx({~0U, ~0U, ~0U}, "a"), "too many elements"},
      {gzipped(folder, idx({2'000'000'000}, "a")), "cut off"},
      {whole.substr(0, whole.size() - 4), "cut off within its gzip stream"},
      {flipped, "damaged"}};
  for (const auto& bad : cases)
    EXPECT_ERROR(data::read_idx(folder.write("bad", bad.first)), folder.path("bad"), bad.second);

  EXPECT_ERROR(data::read_mnist(folder.path(), data::Split::kTest), "t10k-images-idx3-ubyte", folder.path());
  folder.write("t10k-images-idx3-ubyte", idx({2, 1, 1}, "ab"));
  folder.write("t10k-labels-idx1-ubyte", idx({3}, "abc"));
  EXPECT_ERROR(data::read_mnist(folder.path(), data::Split::kTest), "t10k-labels-idx1-ubyte", "[3]", "2 images");
}

}  // namespace
}  // namespace remat::testing
