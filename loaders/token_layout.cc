#include <remat/loaders/token_layout.h>

#include <absl/strings/ascii.h>
#include <iconv.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include <remat/base/check.h>

namespace remat::internal {
namespace {

constexpr int64_t kLargestToken = (1 << 20) - 1;  // above any tokenizer's

// The length of the longest start that is UTF-8 with no zero byte. UTF-16 and tokens are full of those.
size_t length_of_utf8(std::string text) {
  text.resize(std::min(text.find('\0'), text.size()));
  std::string copy(text.size(), '\0');
  char* in = text.data();
  char* out = copy.data();
  size_t unread = text.size();
  size_t room = copy.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-8");
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  return text.size() - unread;
}

template <class Number>
std::vector<Number> numbers_in(const std::string& bytes) {
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  if (!numbers.empty()) std::memcpy(numbers.data(), bytes.data(), numbers.size() * sizeof(Number));
  return numbers;
}

// From all over the file, since its start may be padding. Each piece begins at a token, whatever their width.
std::string pieces_of(ByteFile& file) {
  constexpr int64_t kPiece = 4096;
  constexpr int64_t kMostPieces = 64;
  std::string pieces;
  const int64_t stride = (file.size() / kPiece / kMostPieces + 1) * kPiece;
  for (int64_t offset = 0; offset < file.size(); offset += stride) pieces += file.read(offset, kPiece);
  return pieces;
}

// Read at too great a width, tokens run together into numbers that are too large. Negative numbers pass, as they are
// common for padding, and are named when they are met.
template <class Number>
bool could_be_tokens(const std::vector<Number>& numbers) {
  const auto is_token = [](Number number) {
    return number >= -kLargestToken && number <= kLargestToken && number == std::trunc(number);
  };
  return std::all_of(numbers.begin(), numbers.end(), is_token) &&
         std::any_of(numbers.begin(), numbers.end(), [](Number number) { return number != 0; });
}

// Two 16-bit tokens of a tiny vocabulary, such as DNA's, make a number that is small enough. Both of its halves are
// tiny then, whereas a vocabulary that needs the upper half fills the lower one.
bool are_pairs_of_tiny_tokens(const std::vector<int32_t>& numbers) {
  const auto has_tiny_lower_half = [](int32_t number) { return number % 65536 <= kLargestToken / 65536; };
  return std::any_of(numbers.begin(), numbers.end(), [](int32_t number) { return number >= 65536; }) &&
         2 * std::count_if(numbers.begin(), numbers.end(), has_tiny_lower_half) > std::ssize(numbers);
}

TokenLayout layout_by_numbers(ByteFile& file, const data::ArgumentNames& names) {
  const std::string pieces = pieces_of(file);
  const bool doubles = could_be_tokens(numbers_in<double>(pieces));
  require(!doubles && !could_be_tokens(numbers_in<float>(pieces)), file.path(), " holds ", doubles ? 64 : 32,
          "-bit floats; write the tokens as integers");
  if (could_be_tokens(numbers_in<int64_t>(pieces))) return {0, 8};
  const std::vector<int32_t> numbers = numbers_in<int32_t>(pieces);
  if (could_be_tokens(numbers) && !are_pairs_of_tiny_tokens(numbers)) return {0, 4};
  const bool is_text = std::all_of(pieces.begin(), pieces.end(), [](unsigned char byte) {
    return absl::ascii_isprint(byte) || absl::ascii_isspace(byte);
  });
  return {0, 2,
          is_text
              ? concat(file.path(), " looks like text, but is read as tokens; give ", names.format, " bytes for text")
              : ""};
}

// llm.c begins with 256 integers of 32 bits: a mark, a version and the number of tokens.
std::optional<TokenLayout> layout_by_header(ByteFile& file) {
  constexpr int32_t kGpt2Mark = 20240520;
  constexpr int32_t kLlama3Mark = 20240801;
  const std::vector<int32_t> header = numbers_in<int32_t>(file.read(0, 8));
  if (header.size() < 2 || (header[0] != kGpt2Mark && header[0] != kLlama3Mark)) return std::nullopt;
  const int32_t known = header[0] == kGpt2Mark ? 1 : 7;
  require(header[1] == known, file.path(), " has llm.c's header in version ", header[1], ", not ", known);
  return TokenLayout{std::min<int64_t>(file.size(), 1024), header[0] == kGpt2Mark ? 2 : 4};
}

}  // namespace

TokenLayout layout_of_text(ByteFile& file, const data::ArgumentNames& names) {
  constexpr int64_t kChecked = 64 << 20;
  constexpr int64_t kLongestLetter = 4;
  TokenLayout layout{file.read(0, 3) == "\xEF\xBB\xBF" ? 3 : 0, 1};
  const auto sound = static_cast<int64_t>(length_of_utf8(file.read(0, kChecked + kLongestLetter)));
  if (sound < std::min(kChecked, file.size())) {
    layout.doubt =
        concat(file.path(), " is not UTF-8 text at byte ", sound, ", and is trained on byte for byte. ",
               "Convert UTF-16 or Latin-1 with iconv, unpack an archive, or give ", names.format, " tokens for tokens");
  }
  return layout;
}

TokenLayout layout_of_tokens(ByteFile& file, std::optional<int64_t> token_bytes, const data::ArgumentNames& names) {
  const std::string start = file.read(0, 6);
  require(start != "\x93NUMPY", file.path(), " is a .npy file; write the tokens with tofile()");
  require(!start.starts_with("PK\3\4") || token_bytes, file.path(),
          " is a zip file, as torch.save() and numpy.savez() make; write the tokens with tofile()");
  const std::optional<TokenLayout> stated = layout_by_header(file);
  TokenLayout layout = stated ? *stated : token_bytes ? TokenLayout{0, *token_bytes} : layout_by_numbers(file, names);
  const int64_t bits = 8 * layout.token_bytes;
  require(token_bytes.value_or(layout.token_bytes) == layout.token_bytes, "the header of ", file.path(),
          " says that its tokens have ", bits, " bits");
  const int64_t bytes = file.size() - layout.header_bytes;
  require(bytes % layout.token_bytes == 0, file.path(), bytes % 2 == 1 ? " has an odd number of bytes" : " is cut off",
          ", so it does not hold whole ", bits, "-bit tokens");
  return layout;
}

}  // namespace remat::internal
