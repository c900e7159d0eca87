#include "data/token_file.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <numeric>

#include "command_line.h"
#include "data/fingerprint.h"

namespace examples {
namespace {

// GPT-2's first 256 tokens are the bytes, the printable ones first. So bytes suit its published weights too.
int64_t token_of_byte(uint8_t byte) {
  static const std::array<int64_t, 256> tokens = [] {
    std::array<size_t, 256> bytes{};
    std::iota(bytes.begin(), bytes.end(), 0);
    std::stable_partition(bytes.begin(), bytes.end(),
                          [](size_t b) { return (b > 32 && b < 127) || (b > 160 && b != 173); });
    std::array<int64_t, 256> inverse{};
    for (size_t token = 0; token < bytes.size(); ++token) inverse[bytes[token]] = static_cast<int64_t>(token);
    return inverse;
  }();
  return tokens[byte];
}

}  // namespace

TokenFile::TokenFile(const std::string& path, Format format)
    : path_(path), token_bytes_(format == Format::kTokens ? 2 : 1) {
  std::error_code error;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
  require(!error, "cannot read ", path, ": ", error.message());
  in_.open(path, std::ios::binary);
  require(in_.is_open(), "cannot read ", path, ": ", std::generic_category().message(errno));
  const std::string start = read(0, std::min<int64_t>(bytes, 8));
  constexpr std::string_view kLlmCHeader("\x88\xD8\x34\x01\x01\x00\x00\x00", 8);  // 20240520, then version 1
  if (format == Format::kTokens && start == kLlmCHeader) header_bytes_ = std::min<int64_t>(bytes, 1024);
  if (format == Format::kBytes && start.starts_with("\xEF\xBB\xBF")) header_bytes_ = 3;
  require(format == Format::kBytes || !start.starts_with("\x93NUMPY"), path,
          " is a .npy file; write the tokens with tofile()");
  require((bytes - header_bytes_) % token_bytes_ == 0, path,
          " has an odd number of bytes, so it does not hold 16-bit tokens");
  size_ = (bytes - header_bytes_) / token_bytes_;
}

std::string TokenFile::read(int64_t offset, int64_t bytes) {
  std::string data(static_cast<size_t>(bytes), '\0');
  require(!in_.seekg(offset).read(data.data(), bytes).fail(), "cannot read ", path_, " at byte ", offset);
  return data;
}

std::string TokenFile::fingerprint() {
  const uint64_t hash = hash_bytes(read(header_bytes_, std::min<int64_t>(size_, 1 << 16)));
  return std::to_string(size_) + " tokens that start with hash " + std::to_string(hash);
}

remat::Tensor TokenFile::windows(const std::vector<int64_t>& starts, int64_t length, int64_t vocabulary) {
  std::vector<int64_t> tokens;
  for (const int64_t start : starts) {
    const std::string data = read(header_bytes_ + start * token_bytes_, length * token_bytes_);
    const auto byte = [&](int64_t at) { return static_cast<uint8_t>(data[static_cast<size_t>(at)]); };
    for (int64_t i = 0; i < length; ++i) {
      tokens.push_back(token_bytes_ == 1 ? token_of_byte(byte(i)) : byte(2 * i) + 256 * byte(2 * i + 1));
      require(tokens.back() < vocabulary, "token ", start + i, " of ", path_, " is ", tokens.back(),
              ", but the vocabulary has ", vocabulary);
    }
  }
  return remat::from_data(tokens.data(), {std::ssize(starts), length}, {.dtype = remat::kInt64});
}

}  // namespace examples
