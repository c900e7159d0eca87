#include "data/byte_file.h"

#include <remat/device/bytes.h>

#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include "command_line.h"

namespace examples {
namespace {

std::string gunzip(const std::string& path, size_t most_bytes) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  require(file != nullptr, "cannot read ", path, ": ", std::generic_category().message(errno));
  std::string all;
  std::string chunk(size_t{1} << 20U, '\0');
  while (const size_t got = gzfread(chunk.data(), 1, chunk.size(), file.get())) {
    require(all.size() + got <= most_bytes, "cannot read ", path, ": it unpacks to more than the limit of ",
            remat::format_bytes(most_bytes), "; gunzip it first, since a plain file may be of any size");
    all.append(chunk, 0, got);
  }
  int status = Z_OK;
  gzerror(file.get(), &status);
  require(status == Z_OK, "cannot read ", path, ": its gzip stream is ", status == Z_BUF_ERROR ? "cut off" : "damaged");
  return all;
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

}  // namespace examples
