#pragma once

#include <remat/base/error.h>

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace remat {

// Values by name, in the order of insertion. Items also unpack: `for (const auto& [name, tensor] : dict)`.
template <class Value>
class OrderedDict {
 public:
  struct Item : std::pair<std::string, Value> {
    const std::string& key() const { return this->first; }
    const Value& value() const { return this->second; }
  };

  using ConstIterator = typename std::vector<Item>::const_iterator;

  Value& insert(const std::string& key, Value value) {
    if (!positions_.emplace(key, items_.size()).second) throw Error("the name \"" + key + "\" is taken already");
    return items_.emplace_back(Item{{key, std::move(value)}}).second;
  }

  // Keeps the key's place, if it has one.
  void insert_or_assign(const std::string& key, Value value) {
    const auto found = positions_.find(key);
    if (found == positions_.end()) {
      insert(key, std::move(value));
    } else {
      items_[found->second].second = std::move(value);
    }
  }

  // Null if there is no such key.
  const Value* find(const std::string& key) const {
    const auto found = positions_.find(key);
    return found == positions_.end() ? nullptr : &items_[found->second].second;
  }
  bool contains(const std::string& key) const { return find(key) != nullptr; }
  const Value& operator[](const std::string& key) const {
    if (const Value* value = find(key)) return *value;
    throw Error("there is nothing named \"" + key + "\"");
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> all;
    all.reserve(items_.size());
    for (const Item& item : items_) all.push_back(item.first);
    return all;
  }
  std::vector<Value> values() const {
    std::vector<Value> all;
    all.reserve(items_.size());
    for (const Item& item : items_) all.push_back(item.second);
    return all;
  }

  size_t size() const { return items_.size(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<Item> items_;
  std::unordered_map<std::string, size_t> positions_;
};

}  // namespace remat
