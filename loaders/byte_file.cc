#include <remat/loaders/byte_file.h>

#include <remat/base/bytes.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include <remat/base/check.h>
#include <remat/nn/data/maybe_gzipped.h>

namespace remat::internal {
namespace {

std::string gunzip(const std::string& path, size_t most_bytes) try {
  const MaybeGzipped file(path);
  std::string all = file.read(most_bytes);
  require(file.read(1).empty(), "it unpacks to more than the limit of ", format_bytes(most_bytes),
          "; gunzip it first, since a plain file may be of any size");
  return all;
} catch (const Error& error) {
  fail("cannot read ", path, ": ", error.what());
}

}  // namespace

ByteFile::ByteFile(const std::string& path, int64_t most_unpacked) : path_(path) {
  std::error_code error;
  size_ = static_cast<int64_t>(std::filesystem::file_size(path, error));
  require(!error, "cannot read ", path, ": ", error.message());
  in_.open(path, std::ios::binary);
  require(in_.is_open(), "cannot read ", path, ": ", std::generic_category().message(errno));
  // zlib goes by the first two bytes, which are also the token 35615.
  if (read(0, 3) != "\x1F\x8B\x08") return;
  size_ = std::ssize(unpacked_.emplace(gunzip(path, static_cast<size_t>(most_unpacked))));
}

std::string ByteFile::read(int64_t offset, int64_t bytes) {
  bytes = std::min(bytes, size_ - offset);
  if (bytes <= 0) return "";
  if (unpacked_) return unpacked_->substr(static_cast<size_t>(offset), static_cast<size_t>(bytes));
  std::string data(static_cast<size_t>(bytes), '\0');
  require(!in_.seekg(offset).read(data.data(), bytes).fail(), "cannot read ", path_, " at byte ", offset);
  return data;
}

}  // namespace remat::internal
