#include <remat/nn/data/idx.h>

#include <remat/nn/data/maybe_gzipped.h>
#include <remat/ops/common.h>

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <filesystem>
#include <set>

namespace remat::data {
namespace {

using namespace internal;
namespace fs = std::filesystem;

constexpr uint64_t kLargestIdx = uint64_t{2} << 30U;
constexpr uint64_t kLargestGzipRatio = 1100;  // deflate cannot do better than 1,032 to 1

Tensor parse_idx(const std::string& path) {
  std::error_code error;
  const uint64_t file_bytes = fs::file_size(path, error);
  require(!error, error.message());
  const MaybeGzipped file(path);
  const std::string start = file.read(4);
  const std::vector<uint8_t> magic(start.begin(), start.end());
  require(magic.size() == 4, "it is cut off within its header");
  require(magic[0] == 0 && magic[1] == 0, "it is not an IDX file: it does not begin with two zero bytes");
  require(magic[2] == 8, "its element type is ", int{magic[2]}, "; only 8, unsigned bytes, is supported");
  require(magic[3] >= 1 && magic[3] <= Dims::kCapacity, "it has ", int{magic[3]}, " dimensions; the limit is 1 to 8");

  Dims sizes;
  while (sizes.size() < magic[3]) {
    const std::string big_endian = file.read(4);
    require(big_endian.size() == 4, "it is cut off within its header");
    int64_t size = 0;
    for (const char byte : big_endian) size = size * 256 + static_cast<uint8_t>(byte);
    sizes.push_back(size);
  }
  const size_t bytes = contiguous_spec(sizes, kUInt8).bytes();
  require(bytes <= kLargestIdx, "its shape ", sizes, " is above the limit of 2 GiB");
  const bool could_hold = bytes <= file_bytes * (file.is_gzipped() ? kLargestGzipRatio : 1);
  const std::string data = could_hold ? file.read(bytes + 1) : "";
  require(data.size() >= bytes, "it is cut off: its shape ", sizes, " needs ", bytes, " bytes");
  require(data.size() == bytes, "it has more data than its shape ", sizes, " needs");
  return from_data(data.data(), sizes, {.dtype = kUInt8});
}

// Unpackers and mirrors vary the name: train-images.idx3-ubyte, or a folder around the file. torchvision adds "raw".
std::string find_file(const fs::path& folder, const std::string& name) {
  for (const fs::path& place : {folder, folder / name, folder / "raw", folder / "FashionMNIST" / "raw"}) {
    std::set<fs::path> matches;
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(place, error)) {
      const std::string plain =
          absl::StrReplaceAll(absl::AsciiStrToLower(entry.path().filename().string()), {{".gz", ""}, {".", "-"}});
      if (plain == name && entry.is_regular_file(error)) matches.insert(entry.path());
    }
    if (!matches.empty()) return *matches.begin();
  }
  fail("cannot find ", name, " or ", name, ".gz in ", folder.string());
}

}  // namespace

Tensor read_idx(const std::string& path) try { return parse_idx(path); } catch (const OutOfMemory&) {
  throw;
} catch (const Error& error) {
  fail("cannot read ", path, ": ", error.what());
}

LabelledImages read_mnist(const std::string& folder, Split split) {
  std::error_code error;
  require(fs::is_directory(folder, error), "cannot read data from ", folder, ": there is no such folder");
  const std::string prefix = split == Split::kTrain ? "train" : "t10k";
  const std::string images_path = find_file(folder, prefix + "-images-idx3-ubyte");
  const std::string labels_path = find_file(folder, prefix + "-labels-idx1-ubyte");
  const Tensor images = read_idx(images_path);
  const Tensor labels = read_idx(labels_path);
  require(images.dim() == 3 && images.numel() > 0, images_path, " has shape ", images.sizes(),
          ", not that of images [N, H, W]");
  require(labels.sizes() == images.size(0), labels_path, " has shape ", labels.sizes(), ", but ", images_path, " has ",
          images.size(0), " images");
  return {images.unsqueeze(1), labels.to(kInt64)};
}

}  // namespace remat::data
