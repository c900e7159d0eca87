// The files of make_tokens.py, and their documents in rows.
#include <zlib.h>

#include <map>
#include <numeric>

#include <remat/loaders.h>
#include "support/device_test.h"

namespace remat::testing {
namespace {

class Packing : public ::testing::Test {
 protected:
  using Numbers = std::vector<int64_t>;
  using Stored = std::vector<uint32_t>;
  static constexpr uint32_t kBegins = 1U << 31U;
  static constexpr uint32_t kPrompt = 1U << 30U;
  static constexpr int64_t kVocabulary = 1 << 16;

  template <class Number>
  static std::string bytes_of(const std::vector<Number>& numbers) {
    const auto* first = reinterpret_cast<const char*>(numbers.data());
    return {first, first + numbers.size() * sizeof(Number)};
  }

  static std::string marked(const Stored& tokens,
                            const std::vector<std::string>& texts = std::vector<std::string>(kVocabulary)) {
    Stored ends;
    std::string joined;
    for (const std::string& text : texts) ends.push_back(static_cast<uint32_t>((joined += text).size()));
    return "\x89REMATOK" + bytes_of(Stored{1, static_cast<uint32_t>(texts.size())}) +
           bytes_of(Numbers{std::ssize(tokens)}) + bytes_of(tokens) + bytes_of(ends) + joined;
  }

  std::shared_ptr<data::TokenFile> open(const std::string& bytes, const std::string& format = "") {
    return std::make_shared<data::TokenFile>(folder.write("file" + std::to_string(files++), bytes), format);
  }

  static data::PackedBatch all_rows(data::PackedDocuments& documents) {
    Numbers indices(documents.size());
    std::iota(indices.begin(), indices.end(), 0);
    return documents.rows(indices, kVocabulary);
  }

  static Numbers numbers(const Tensor& tensor) { return tensor.to_vector<int64_t>(); }

  const std::string small = marked({kBegins | kPrompt | 2, kPrompt | 0, 1, kBegins | 2}, {"a", "", {"\0\xC3", 2}});
  TemporaryFolder folder;
  int files = 0;
};

TEST_F(Packing, KnowsAMarkedFileByItsHeader) {
  gzFile zipped = gzopen(folder.path("zipped").c_str(), "wb");
  gzwrite(zipped, small.data(), static_cast<unsigned>(small.size()));
  gzclose(zipped);
  for (const std::string& path : {folder.write("a.txt", small), folder.write("a.bin", small), folder.path("zipped")}) {
    for (const char* format : {"", "tokens", "tokens32"}) {
      data::TokenFile file(path, format);
      EXPECT_EQ(file.size(), 4);
      EXPECT_FALSE(file.is_text());
      EXPECT_EQ(file.doubt(), "");
      EXPECT_EQ(file.vocabulary(), 3);
      EXPECT_EQ(numbers(file.windows({0, 1}, 3, 3)), (Numbers{2, 0, 1, 0, 1, 2}));
      EXPECT_ERROR(file.windows({2}, 3, 3), "ends before token 5");
      EXPECT_ERROR(file.windows({0}, 1, 2), "is 2, but the vocabulary has 2");
    }
  }
  EXPECT_ERROR(open(small, "tokens16"), "have 32 bits");
  EXPECT_ERROR(open(small, "words"), "no format");
  EXPECT_EQ(open(small, "bytes")->size(), std::ssize(small));
}

TEST_F(Packing, GivesTheTextOfTokens) {
  EXPECT_TRUE(open(small)->has_texts());
  EXPECT_EQ(open(small)->text_of({0, 1, 2, 3, -100, 0}), std::string({'a', '\0', '\xC3', 'a'}));
  const auto text = open("plain text");
  EXPECT_FALSE(text->has_texts());
  EXPECT_EQ(text->vocabulary(), std::nullopt);
  EXPECT_ERROR(text->text_of({0}), "does not hold the texts");
}

TEST_F(Packing, RefusesADamagedFile) {
  for (size_t size = 8; size < small.size(); ++size) EXPECT_ERROR(open(small.substr(0, size)), "is cut off") << size;
  const auto changed = [&](size_t offset, uint32_t number) {
    return std::string(small).replace(offset, 4, bytes_of(Stored{number}));
  };
  EXPECT_ERROR(open(changed(8, 2)), "version 2", "reads version 1");
  EXPECT_ERROR(open(changed(12, 0)), "is damaged", "vocabulary of 0");
  EXPECT_ERROR(open(changed(12, ~0U)), "is damaged", "vocabulary of 4294967295");
  EXPECT_ERROR(open(changed(20, 1U << 30U)), "is cut off");  // four times this count wraps around
  EXPECT_ERROR(open(changed(40, 2)), "is damaged", "out of order");
  EXPECT_ERROR(open(small + small), "is damaged", "cannot be joined");
  EXPECT_ERROR(open(changed(32, 3))->windows({0}, 4, 100), "is damaged: token 2 is 3");
  EXPECT_ERROR(data::PackedDocuments(open(changed(32, 3)), 4), "is damaged: token 2 is 3");
}

TEST_F(Packing, PutsDocumentsSideBySide) {
  data::PackedDocuments documents(
      open(marked({kBegins | 1, 2, 3, kBegins | kPrompt | 4, kPrompt | 5, 6, 7, kPrompt | 8})), 8);
  EXPECT_FALSE(documents.has_one_document_a_row());
  const data::PackedBatch batch = all_rows(documents);
  EXPECT_EQ(numbers(batch.tokens), (Numbers{4, 5, 6, 7, 1, 2, 0, 0}));
  EXPECT_EQ(numbers(batch.targets), (Numbers{-100, 6, 7, -100, 2, 3, -100, -100}));
  EXPECT_EQ(numbers(batch.positions), (Numbers{0, 1, 2, 3, 0, 1, 0, 1}));
  EXPECT_EQ(numbers(batch.documents), (Numbers{0, 0, 0, 0, 1, 1, 2, 2}));
  EXPECT_EQ(batch.learned, 4);
  EXPECT_EQ(documents.rows({0, 0}, 9).learned, 8);
  EXPECT_EQ(documents.rows({}, 9).tokens.size(1), 8);
  EXPECT_ERROR(documents.rows({0}, 8), "is 8, but the vocabulary has 8");
  EXPECT_ERROR(documents.rows({1}, 9), "no row 1");
  EXPECT_ERROR(documents.rows({-1}, 9), "no row -1");
  EXPECT_ERROR(data::PackedDocuments(open(small), 0), "at least 1");
}

TEST_F(Packing, LeavesOutPiecesWithNothingToLearn) {
  data::PackedDocuments documents(open(marked({kBegins | 9, kBegins | kPrompt | 1, kPrompt | 2, kPrompt | 3, 4})), 2);
  EXPECT_TRUE(documents.has_one_document_a_row());
  EXPECT_EQ(numbers(all_rows(documents).tokens), (Numbers{3, 0}));
  EXPECT_EQ(numbers(all_rows(documents).targets), (Numbers{4, -100}));
  for (const std::string& bytes : {marked({}), marked({kBegins | 1, kPrompt | 2}), std::string(), std::string("a")})
    EXPECT_EQ(data::PackedDocuments(open(bytes), 2).size(), 0);
}

TEST_F(Packing, FindsTheTokensThatEndWhatIsLearned) {
  // 9 ends two answers and lies within one; 3 ends one and lies within one; 8 ends a text; 7 only ends a prompt.
  const auto file =
      open(marked({kBegins | kPrompt | 1, kPrompt | 7, 9, 3, 9, kPrompt | 1, 3, kPrompt | 1, 2, 9, kBegins | 5, 2, 8}));
  EXPECT_EQ(file->end_tokens(), (Numbers{8, 9}));
  EXPECT_EQ(open("plain text")->end_tokens(), Numbers{});
  // The end of a read is not the end of a text.
  Stored tokens((1 << 16) + 1, 1);
  tokens[tokens.size() - 2] = 2;
  tokens.back() = 3;
  EXPECT_EQ(open(marked(tokens))->end_tokens(), Numbers{3});
}

TEST_F(Packing, AddsAnEndTargetAfterEachAnswer) {
  // The answers end within a document, at a document's end and at the file's end. A prompt's 9 gets no target.
  const auto file = open(marked({kBegins | kPrompt | 1, kPrompt | 9, 2, 9, kPrompt | 3, 9, kBegins | 4, 9, 5, 9}));
  data::PackedDocuments documents(file, 11, {{9}, 7});
  EXPECT_EQ(numbers(all_rows(documents).tokens), (Numbers{1, 9, 2, 9, 3, 9, 4, 9, 5, 9, 0}));
  EXPECT_EQ(numbers(all_rows(documents).targets), (Numbers{-100, 2, 9, 7, 9, 7, 9, 5, 9, 7, -100}));
  for (int64_t length = 1; length < 11; ++length) {
    data::PackedDocuments cut(file, length, {{9}, 7});
    EXPECT_EQ(all_rows(cut).learned, 9) << length;
    EXPECT_EQ(std::ranges::count(numbers(all_rows(cut).targets), 7), 3) << length;
  }
  EXPECT_ERROR(data::PackedDocuments(file, 4, {{9}, 10}).rows({0}, 10), "the end token is 10");
  EXPECT_ERROR(data::PackedDocuments(open("plain text"), 4, {{9}, 7}), "make_tokens.py");
}

TEST_F(Packing, CutsAFileWithoutMarksInOrder) {
  const auto text = open(R"(!"#$%&'()*)");  // GPT-2's first ten tokens
  for (const auto& file : {text, open(bytes_of(std::vector<uint16_t>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}), "tokens16")}) {
    data::PackedDocuments documents(file, 4);
    EXPECT_TRUE(documents.has_one_document_a_row());
    const data::PackedBatch batch = all_rows(documents);
    EXPECT_EQ(numbers(batch.tokens), (Numbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0}));
    EXPECT_EQ(numbers(batch.targets), (Numbers{1, 2, 3, 4, 5, 6, 7, 8, 9, -100, -100, -100}));
    EXPECT_EQ(numbers(batch.positions), (Numbers{0, 1, 2, 3, 0, 1, 2, 3, 0, 0, 1, 2}));
    EXPECT_EQ(numbers(batch.documents), (Numbers{0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1}));
    EXPECT_EQ(data::PackedDocuments(file, 3).size(), 3);
  }
}

// Each token is its own place in the file, which is long enough to take several reads.
TEST_F(Packing, LearnsEachTargetOnceInFullRows) {
  constexpr int64_t kLength = 64;
  data::StepRandom random(0, 0);
  Stored tokens;
  Numbers expected;
  std::map<int64_t, int64_t> start_of;
  while (tokens.size() < 70000) {
    const int64_t start = std::ssize(tokens);
    const int64_t size = 1 + random.below(random.below(20) == 0 ? 4 * kLength : kLength + 2);
    const int64_t prompt = random.below(size);
    for (int64_t i = 0; i < size; ++i) {
      tokens.push_back(static_cast<uint32_t>(start + i) | (i == 0 ? kBegins : 0) | (i < prompt ? kPrompt : 0));
      start_of[start + i] = start;
      if (i > 0 && i >= prompt) expected.push_back(start + i);
    }
  }
  data::PackedDocuments documents(open(marked(tokens, std::vector<std::string>(tokens.size()))), kLength);
  Numbers targets, documents_a_row;
  int64_t learned = 0;
  for (int64_t row = 0; row < documents.size(); ++row) {
    const data::PackedBatch batch = documents.rows({row}, std::ssize(tokens));
    const Numbers token = numbers(batch.tokens), target = numbers(batch.targets);
    const Numbers position = numbers(batch.positions), document = numbers(batch.documents);
    for (size_t i = 0; i < token.size(); ++i) {
      if (i > 0) {
        ASSERT_EQ(document[i], document[i - 1] + (position[i] == 0 ? 1 : 0));
      }
      if (target[i] == -100) continue;
      targets.push_back(target[i]);
      ASSERT_EQ(target[i], token[i] + 1);
      // So a document that fits is whole, and all that goes before a target is its own.
      ASSERT_EQ(position[i], (token[i] - start_of[target[i]]) % kLength);
      ASSERT_EQ(token[i - position[i]], token[i] - position[i]);
    }
    learned += batch.learned;
    documents_a_row.push_back(document.back() + 1);
  }
  std::sort(targets.begin(), targets.end());
  EXPECT_EQ(targets, expected);
  EXPECT_EQ(learned, std::ssize(expected));
  EXPECT_LT(documents.size() * kLength, std::ssize(tokens));

  const auto mean_of_last = [&](int64_t rows) {
    return std::accumulate(documents_a_row.end() - rows, documents_a_row.end(), 0.0) / static_cast<double>(rows);
  };
  EXPECT_NEAR(mean_of_last(documents.size() / 10), mean_of_last(documents.size()), 0.2);
}

// In the file's order, the short documents would share rows, and leave the long ones alone in theirs.
TEST_F(Packing, FillsRowsWhateverTheOrder) {
  Stored tokens;
  for (const size_t targets : {3, 3, 3, 3, 7, 7, 7, 7}) {
    tokens.push_back(kBegins);
    tokens.insert(tokens.end(), targets, 1);
  }
  EXPECT_EQ(data::PackedDocuments(open(marked(tokens)), 10).size(), 4);
}

}  // namespace
}  // namespace remat::testing
