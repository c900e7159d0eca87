#include <remat/loaders/token_file.h>

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include <remat/base/check.h>
#include <remat/ops/functions.h>

namespace remat::data {

using internal::MarkedTokens;
using internal::require;
using internal::TokenMarks;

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

// Nothing if the format states no width.
std::optional<int64_t> token_bytes_in(const std::string& format) {
  for (const int64_t bytes : {2, 4, 8}) {
    if (format == "tokens" + std::to_string(8 * bytes)) return bytes;
  }
  require(format.empty() || format == "tokens", "there is no format \"", format,
          "\"; choose bytes, tokens, tokens16, tokens32 or tokens64");
  return std::nullopt;
}

internal::TokenLayout layout_in(internal::ByteFile& file, bool is_marked, const std::string& format,
                                const ArgumentNames& names) {
  if (is_marked) {
    require(token_bytes_in(format).value_or(MarkedTokens::kTokenBytes) == MarkedTokens::kTokenBytes, "the header of ",
            file.path(), " says that its tokens have 32 bits");
    return {MarkedTokens::kHeaderBytes, MarkedTokens::kTokenBytes};
  }
  const std::string name = absl::AsciiStrToLower(file.path());
  const bool named_as_tokens = name.ends_with(".bin") || name.ends_with(".bin.gz");
  if (format == "bytes" || (format.empty() && !named_as_tokens)) return internal::layout_of_text(file, names);
  return internal::layout_of_tokens(file, token_bytes_in(format), names);
}

}  // namespace

TokenFile::TokenFile(const std::string& path, const std::string& format, const ArgumentNames& names)
    : file_(path),
      marked_(format == "bytes" ? std::nullopt : internal::find_marked_tokens(file_)),
      layout_(layout_in(file_, has_marks(), format, names)),
      size_(marked_ ? marked_->size : (file_.size() - layout_.header_bytes) / layout_.token_bytes) {}

std::string TokenFile::fingerprint() {
  const uint64_t hash = internal::hash_bytes(file_.read(layout_.header_bytes, std::min<int64_t>(size_, 1 << 16)));
  return std::to_string(size_) + " tokens that start with hash " + std::to_string(hash);
}

int64_t TokenFile::token_at(const char* bytes) const {
  if (is_text()) return token_of_byte(static_cast<uint8_t>(*bytes));
  if (marked_) return integer_at<uint32_t>(bytes) & MarkedTokens::kTokenMask;
  if (layout_.token_bytes == 2) return integer_at<uint16_t>(bytes);
  return layout_.token_bytes == 4 ? integer_at<int32_t>(bytes) : integer_at<int64_t>(bytes);
}

void TokenFile::check_window(int64_t start, int64_t length) const {
  require(length >= 0, "a window's length cannot be negative, got ", length);
  require(start >= 0, "a window cannot start at token ", start);
  require(length <= size_ - start, file_.path(), " ends before token ",
          static_cast<uint64_t>(start) + static_cast<uint64_t>(length));
}

std::string TokenFile::read_window(int64_t start, int64_t length) {
  check_window(start, length);
  const int64_t width = layout_.token_bytes;
  std::string data = file_.read(layout_.header_bytes + start * width, length * width);
  for (int64_t i = 0; marked_ && i < length; ++i) {
    const int64_t token = token_at(data.data() + i * width);
    require(token < std::ssize(marked_->texts), file_.path(), " is damaged: token ", start + i, " is ", token,
            ", but its own vocabulary has ", marked_->texts.size());
  }
  return data;
}

std::vector<int64_t> TokenFile::tokens(int64_t start, int64_t length, int64_t vocabulary) {
  const std::string data = read_window(start, length);
  const int64_t width = layout_.token_bytes;
  std::vector<int64_t> window;
  for (int64_t i = 0; i < length; ++i) {
    const int64_t token = window.emplace_back(token_at(data.data() + i * width));
    require(token >= 0 && token < vocabulary, "token ", start + i, " of ", file_.path(), ", read as ", 8 * width,
            " bits, is ", token, ", but the vocabulary has ", vocabulary);
  }
  return window;
}

Tensor TokenFile::windows(const std::vector<int64_t>& starts, int64_t length, int64_t vocabulary) {
  require(length >= 0, "a window's length cannot be negative, got ", length);
  std::vector<int64_t> all;
  for (const int64_t start : starts) {
    const std::vector<int64_t> window = tokens(start, length, vocabulary);
    all.insert(all.end(), window.begin(), window.end());
  }
  return from_data(all.data(), {std::ssize(starts), length}, {.dtype = kInt64});
}

std::optional<int64_t> TokenFile::vocabulary() const {
  if (!marked_) return std::nullopt;
  return std::ssize(marked_->texts);
}

std::vector<TokenMarks> TokenFile::marks(int64_t start, int64_t length) {
  check_window(start, length);
  const std::string data = marked_ ? read_window(start, length) : "";
  std::vector<TokenMarks> window;
  for (int64_t i = 0; i < length; ++i) {
    const int64_t stored = marked_ ? integer_at<uint32_t>(data.data() + i * MarkedTokens::kTokenBytes) : 0;
    window.push_back({.begins_document = start + i == 0 || (stored & MarkedTokens::kBeginsDocument) != 0,
                      .is_learned = (stored & MarkedTokens::kNotLearned) == 0});
  }
  return window;
}

std::vector<int64_t> TokenFile::end_tokens() {
  if (!marked_) return {};
  constexpr int64_t kTokensARead = 1 << 16;
  const int64_t vocabulary = std::ssize(marked_->texts);
  // For each token, how often it is the last one learned, less how often more follows.
  std::vector<int64_t> votes(static_cast<size_t>(vocabulary));
  for (int64_t start = 0; start < size_; start += kTokensARead) {
    const int64_t length = std::min(kTokensARead, size_ - start);
    const std::vector<int64_t> window = tokens(start, length, vocabulary);
    const std::vector<TokenMarks> marked = marks(start, std::min(length + 1, size_ - start));
    const auto is_target = [&](size_t i) {
      return i < marked.size() && marked[i].is_learned && !marked[i].begins_document;
    };
    for (size_t i = 0; i < window.size(); ++i) {
      if (is_target(i)) votes[static_cast<size_t>(window[i])] += is_target(i + 1) ? -1 : 1;
    }
  }
  std::vector<int64_t> ends;
  for (int64_t token = 0; token < vocabulary; ++token) {
    if (votes[static_cast<size_t>(token)] > 0) ends.push_back(token);
  }
  return ends;
}

std::string TokenFile::text_of(const std::vector<int64_t>& tokens) const {
  require(has_texts(), file_.path(), " does not hold the texts of its tokens; make_tokens.py writes files that do");
  std::string text;
  for (const int64_t token : tokens) {
    if (token >= 0 && token < std::ssize(marked_->texts)) text += marked_->texts[static_cast<size_t>(token)];
  }
  return text;
}

}  // namespace remat::data
