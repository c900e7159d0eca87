#include <remat/loaders/token_file.h>

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include <remat/base/check.h>
#include <remat/ops/functions.h>

namespace remat::data {

using internal::require;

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

template <class Integer>
int64_t integer_at(const char* bytes) {
  Integer value = 0;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

TokenLayout layout_in(ByteFile& file, const std::string& format, const ArgumentNames& names) {
  const std::string name = absl::AsciiStrToLower(file.path());
  const bool named_as_tokens = name.ends_with(".bin") || name.ends_with(".bin.gz");
  if (format == "bytes" || (format.empty() && !named_as_tokens)) return layout_of_text(file, names);
  for (const int64_t bytes : {2, 4, 8}) {
    if (format == "tokens" + std::to_string(8 * bytes)) return layout_of_tokens(file, bytes, names);
  }
  require(format.empty() || format == "tokens", "there is no format \"", format,
          "\"; choose bytes, tokens, tokens16, tokens32 or tokens64");
  return layout_of_tokens(file, std::nullopt, names);
}

}  // namespace

TokenFile::TokenFile(const std::string& path, const std::string& format, const ArgumentNames& names)
    : file_(path),
      layout_(layout_in(file_, format, names)),
      size_((file_.size() - layout_.header_bytes) / layout_.token_bytes) {}

std::string TokenFile::fingerprint() {
  const uint64_t hash = hash_bytes(file_.read(layout_.header_bytes, std::min<int64_t>(size_, 1 << 16)));
  return std::to_string(size_) + " tokens that start with hash " + std::to_string(hash);
}

int64_t TokenFile::token_at(const char* bytes) const {
  if (is_text()) return token_of_byte(static_cast<uint8_t>(*bytes));
  if (layout_.token_bytes == 2) return integer_at<uint16_t>(bytes);
  return layout_.token_bytes == 4 ? integer_at<int32_t>(bytes) : integer_at<int64_t>(bytes);
}

Tensor TokenFile::windows(const std::vector<int64_t>& starts, int64_t length, int64_t vocabulary) {
  require(length >= 0, "a window's length cannot be negative, got ", length);
  const int64_t width = layout_.token_bytes;
  std::vector<int64_t> tokens;
  for (const int64_t start : starts) {
    require(start >= 0, "a window cannot start at token ", start);
    require(length <= size_ - start, file_.path(), " ends before token ",
            static_cast<uint64_t>(start) + static_cast<uint64_t>(length));
    const std::string data = file_.read(layout_.header_bytes + start * width, length * width);
    for (int64_t i = 0; i < length; ++i) {
      const int64_t token = tokens.emplace_back(token_at(data.data() + i * width));
      require(token >= 0 && token < vocabulary, "token ", start + i, " of ", file_.path(), ", read as ", 8 * width,
              " bits, is ", token, ", but the vocabulary has ", vocabulary);
    }
  }
  return from_data(tokens.data(), {std::ssize(starts), length}, {.dtype = kInt64});
}

}  // namespace remat::data
