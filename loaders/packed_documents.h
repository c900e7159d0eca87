#pragma once

#include <remat/loaders/token_file.h>

#include <memory>

namespace remat::data {

// Each tensor is int64 [rows, length] on the CPU.
struct PackedBatch {
  Tensor tokens;     // 0 in the padding at a row's end
  Tensor targets;    // the next token, or -100 where nothing is to be learned
  Tensor positions;  // from 0 in each document
  Tensor documents;  // from 0 in each row; the padding is a document of its own
  int64_t learned;   // the targets that are not -100
};

// Teaches a model to stop where the file ends its answers in tokens that the model does not stop at. Where one of
// `after` is learned and what follows it is not, `token` is its target.
struct EndTarget {
  std::vector<int64_t> after;
  int64_t token = 0;
};

// A file's documents in rows of one length. A document's last token is only a target, so length + 1 tokens fit a row.
// A longer document is cut into pieces, which count as documents. A piece with nothing to learn is left out.
// The rows have a fixed, shuffled order. But a file without marks is one document, whose rows follow the text.
class PackedDocuments {
 public:
  PackedDocuments(std::shared_ptr<TokenFile> file, int64_t length, EndTarget end = {});

  // The number of rows. It is 0 if there is nothing to learn.
  int64_t size() const;
  // Padding aside. If so, causal attention needs no mask.
  bool has_one_document_a_row() const { return has_one_document_a_row_; }
  // It throws on a token that is not in the vocabulary.
  PackedBatch rows(const std::vector<int64_t>& indices, int64_t vocabulary);

 private:
  // Its targets lie one token further on.
  struct Piece {
    int64_t start;
    int64_t length;
  };
  using Row = std::vector<Piece>;

  bool needs_end_target(int64_t token, internal::TokenMarks marks) const;
  std::vector<Piece> find_pieces();
  std::vector<Row> pack(std::vector<Piece> pieces) const;
  Row row_at(int64_t index) const;

  std::shared_ptr<TokenFile> file_;
  int64_t length_;
  EndTarget end_;
  std::vector<Row> rows_;  // empty for a file without marks
  bool has_one_document_a_row_ = true;
};

}  // namespace remat::data
