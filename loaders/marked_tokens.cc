#include <remat/loaders/marked_tokens.h>

#include <algorithm>
#include <cstring>

#include <remat/base/check.h>

namespace remat::internal {
namespace {

constexpr std::string_view kFileMark = "\x89REMATOK";
constexpr uint32_t kFileVersion = 1;
constexpr int64_t kLargestVocabulary = 1 << 22;  // far above any tokenizer's

struct MarkedHeader {
  char mark[kFileMark.size()];
  uint32_t version;
  uint32_t vocabulary;
  uint64_t tokens;
};
static_assert(sizeof(MarkedHeader) == MarkedTokens::kHeaderBytes);

// The table gives the place where each text ends, and then the texts.
std::vector<std::string> read_texts(ByteFile& file, int64_t offset, size_t vocabulary) {
  std::vector<uint32_t> ends(vocabulary);
  const auto bytes_of_ends = static_cast<int64_t>(vocabulary * sizeof(uint32_t));
  const int64_t bytes_of_texts = file.size() - offset - bytes_of_ends;
  require(bytes_of_texts >= 0, file.path(), " is cut off in its vocabulary");
  std::memcpy(ends.data(), file.read(offset, bytes_of_ends).data(), static_cast<size_t>(bytes_of_ends));
  require(std::is_sorted(ends.begin(), ends.end()), file.path(), " is damaged: its vocabulary is out of order");
  require(bytes_of_texts >= ends.back(), file.path(), " is cut off in its vocabulary");
  require(bytes_of_texts == ends.back(), file.path(), " is damaged: ", bytes_of_texts - ends.back(),
          " bytes follow its vocabulary. Token files cannot be joined; give make_tokens.py all the inputs at once");

  const std::string joined = file.read(offset + bytes_of_ends, bytes_of_texts);
  std::vector<std::string> texts;
  uint32_t begin = 0;
  for (const uint32_t end : ends) {
    texts.push_back(joined.substr(begin, end - begin));
    begin = end;
  }
  return texts;
}

}  // namespace

std::optional<MarkedTokens> find_marked_tokens(ByteFile& file) {
  const std::string start = file.read(0, MarkedTokens::kHeaderBytes);
  if (!start.starts_with(kFileMark)) return std::nullopt;
  MarkedHeader header{};
  require(start.size() == sizeof header, file.path(), " is cut off in its header");
  std::memcpy(&header, start.data(), sizeof header);
  require(header.version == kFileVersion, file.path(), " is a token file of version ", header.version,
          ", but this remat reads version ", kFileVersion);
  require(header.vocabulary > 0 && header.vocabulary <= kLargestVocabulary, file.path(),
          " is damaged: it states a vocabulary of ", header.vocabulary, ", not 1 to ", kLargestVocabulary);
  const int64_t room = (file.size() - MarkedTokens::kHeaderBytes) / MarkedTokens::kTokenBytes;
  require(header.tokens <= static_cast<uint64_t>(room), file.path(), " is cut off after ", room, " of its ",
          header.tokens, " tokens");
  const auto size = static_cast<int64_t>(header.tokens);
  const int64_t table = MarkedTokens::kHeaderBytes + size * MarkedTokens::kTokenBytes;
  return MarkedTokens{size, read_texts(file, table, header.vocabulary)};
}

}  // namespace remat::internal
