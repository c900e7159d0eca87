#include <remat/loaders/fingerprint.h>

#include <absl/strings/str_format.h>
#include <sys/stat.h>
#include <zlib.h>

#include <algorithm>
#include <fstream>

namespace remat::data {
namespace {

struct Checksum {
  uLong value = 0;

  void add(std::string_view bytes) {
    // zlib starts afresh on a null pointer.
    if (!bytes.empty()) value = crc32_z(value, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  }
  void add(int64_t number) { add(std::to_string(number) + " "); }
};

}  // namespace

DataDigest digest_of(std::string_view in_memory, const std::vector<std::string>& files, int64_t most_read) {
  constexpr int64_t kBlock = 1 << 20;
  Checksum dates;
  std::vector<int64_t> sizes;
  int64_t total = 0;
  for (const std::string& path : files) {
    struct stat status {};
    total += sizes.emplace_back(stat(path.c_str(), &status) == 0 ? status.st_size : 0);
    dates.add(status.st_mtime);
  }
  const bool is_whole = total <= most_read;
  const int64_t stride = is_whole ? 1 : (total + most_read - 1) / most_read;

  Checksum contents;
  contents.add(in_memory);
  std::string block(kBlock, '\0');
  int64_t passed = 0;
  int64_t taken = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    if (!is_whole) contents.add(sizes[i]);
    std::ifstream in;
    for (int64_t offset = 0; offset < sizes[i]; offset += kBlock) {
      const int64_t bytes = std::min(kBlock, sizes[i] - offset);
      if (taken * stride <= passed) {
        if (!in.is_open()) in.open(files[i], std::ios::binary);
        contents.add({block.data(), static_cast<size_t>(in.seekg(offset).read(block.data(), bytes).gcount())});
        taken += bytes;
      }
      passed += bytes;
    }
  }
  return {absl::StrFormat("%d bytes with checksum %08x", std::ssize(in_memory) + total, contents.value),
          is_whole ? "" : absl::StrFormat("%08x", dates.value)};
}

}  // namespace remat::data
