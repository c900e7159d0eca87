#include <remat/loaders/packed_documents.h>

#include <algorithm>
#include <map>

#include <remat/base/check.h>
#include <remat/loaders/order.h>
#include <remat/ops/functions.h>

namespace remat::data {

using internal::require;

PackedDocuments::PackedDocuments(std::shared_ptr<TokenFile> file, int64_t length, EndTarget end)
    : file_(std::move(file)), length_(length), end_(std::move(end)) {
  require(file_ != nullptr, "PackedDocuments needs a file");
  require(length > 0, "a row's length must be at least 1, got ", length);
  require(end_.after.empty() || file_->has_marks(), "an EndTarget needs a file from make_tokens.py");
  if (!file_->has_marks()) return;
  std::vector<Row> packed = pack(find_pieces());
  if (packed.empty()) return;
  // Packing sorts by length. Shuffled, any range of rows is a fair sample to hold out.
  for (const int64_t index : ShuffledBatches(std::ssize(packed), std::ssize(packed), /*seed=*/0).indices(0))
    rows_.push_back(std::move(packed[static_cast<size_t>(index)]));
  has_one_document_a_row_ = std::all_of(rows_.begin(), rows_.end(), [](const Row& row) { return row.size() == 1; });
}

bool PackedDocuments::needs_end_target(int64_t token, internal::TokenMarks marks) const {
  return marks.is_learned && !marks.begins_document && std::ranges::count(end_.after, token) > 0;
}

std::vector<PackedDocuments::Piece> PackedDocuments::find_pieces() {
  constexpr int64_t kTokensARead = 1 << 16;
  std::vector<Piece> pieces;
  Piece piece{0, 0};
  bool has_target = false;
  const auto start_piece_at = [&](int64_t start) {
    if (has_target) pieces.push_back(piece);
    piece = {start, 0};
    has_target = false;
  };
  bool follows_end = false;
  const auto add_target = [&](bool is_learned) {
    ++piece.length;
    has_target = has_target || is_learned;
  };
  // The first token begins a document, marked or not.
  for (int64_t index = 1; index < file_->size();) {
    const int64_t count = std::min(kTokensARead, file_->size() - index);
    const std::vector<int64_t> tokens = file_->tokens(index, count, file_->vocabulary().value_or(0));
    const std::vector<internal::TokenMarks> marks = file_->marks(index, count);
    for (size_t i = 0; i < tokens.size(); ++i, ++index) {
      if (follows_end || !marks[i].begins_document) add_target(follows_end || marks[i].is_learned);
      // A full piece's last target is the next one's first token.
      if (marks[i].begins_document || piece.length == length_) start_piece_at(index);
      follows_end = needs_end_target(tokens[i], marks[i]);
    }
  }
  if (follows_end) add_target(true);
  start_piece_at(file_->size());
  return pieces;
}

// Best fit decreasing: from the longest piece down, each goes into the fullest row that has room for it.
std::vector<PackedDocuments::Row> PackedDocuments::pack(std::vector<Piece> pieces) const {
  std::stable_sort(pieces.begin(), pieces.end(), [](Piece a, Piece b) { return a.length > b.length; });
  std::vector<Row> packed;
  std::multimap<int64_t, size_t> rows_by_room;
  for (const Piece piece : pieces) {
    auto best = rows_by_room.lower_bound(piece.length);
    if (best == rows_by_room.end()) {
      best = rows_by_room.emplace(length_, packed.size());
      packed.emplace_back();
    }
    const auto [room, row] = *best;
    rows_by_room.erase(best);
    packed[row].push_back(piece);
    if (room > piece.length) rows_by_room.emplace(room - piece.length, row);
  }
  return packed;
}

int64_t PackedDocuments::size() const {
  if (file_->has_marks()) return std::ssize(rows_);
  const int64_t targets = file_->size() - 1;
  return targets > 0 ? (targets - 1) / length_ + 1 : 0;
}

PackedDocuments::Row PackedDocuments::row_at(int64_t index) const {
  require(index >= 0 && index < size(), "there is no row ", index, " among the ", size(), " rows");
  if (file_->has_marks()) return rows_[static_cast<size_t>(index)];
  const int64_t start = index * length_;
  return {{start, std::min(length_, file_->size() - 1 - start)}};
}

PackedBatch PackedDocuments::rows(const std::vector<int64_t>& indices, int64_t vocabulary) {
  constexpr int64_t kNoTarget = -100;
  require(end_.after.empty() || (end_.token >= 0 && end_.token < vocabulary), "the end token is ", end_.token,
          ", but the vocabulary has ", vocabulary);
  std::vector<int64_t> tokens, targets, positions, documents;
  const auto add = [&](int64_t token, int64_t target, size_t position, size_t document) {
    tokens.push_back(token);
    targets.push_back(target);
    positions.push_back(static_cast<int64_t>(position));
    documents.push_back(static_cast<int64_t>(document));
  };
  for (const int64_t index : indices) {
    const Row row = row_at(index);
    const size_t end = tokens.size() + static_cast<size_t>(length_);
    for (size_t document = 0; document < row.size(); ++document) {
      const auto [start, length] = row[document];
      // With an end target, a piece may take in the file's last token.
      const int64_t count = std::min(length + 1, file_->size() - start);
      const std::vector<int64_t> piece = file_->tokens(start, count, vocabulary);
      const std::vector<internal::TokenMarks> marks = file_->marks(start, count);
      for (size_t i = 0; i < static_cast<size_t>(length); ++i) {
        const bool learns_next = i + 1 < piece.size() && marks[i + 1].is_learned && !marks[i + 1].begins_document;
        const int64_t otherwise = needs_end_target(piece[i], marks[i]) ? end_.token : kNoTarget;
        add(piece[i], learns_next ? piece[i + 1] : otherwise, i, document);
      }
    }
    for (size_t i = 0; tokens.size() < end; ++i) add(0, kNoTarget, i, row.size());
  }
  const auto tensor_of = [&](const std::vector<int64_t>& numbers) {
    return from_data(numbers.data(), {std::ssize(indices), length_}, {.dtype = kInt64});
  };
  return {tensor_of(tokens), tensor_of(targets), tensor_of(positions), tensor_of(documents),
          std::ssize(targets) - std::count(targets.begin(), targets.end(), kNoTarget)};
}

}  // namespace remat::data
