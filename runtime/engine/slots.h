// Lets each part of the program keep its own facts about a value, without a field in Value.
//
// Every value has a small number, its slot, which passes to a new value once it has ceased to exist. A side table is an
// array by slot:
//
//     slot                   0     1     2
//     values                 a     b     c
//     Residency's claims     ...   ...   ...        claims[b] is entry 1
//     the account's labels   ...   ...   ...
//
// So a lookup is one index, and a part that is left out costs nothing. Recipes have slots in the same way.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

namespace remat::internal {

// Owns the items, at stable addresses, and recycles them, which keeps malloc off the path of every op.
template <class Item>
class Slots {
 public:
  class Table {
   public:
    virtual ~Table() = default;
    // The slot has a new item. It is at most one past the last.
    virtual void reset(uint32_t slot) = 0;
  };

  Item* acquire() {
    if (spare_.empty()) {
      for (Table* table : self_cleaning_) table->reset(static_cast<uint32_t>(items_.size()));
      spare_.push_back(&items_.emplace_back());
      spare_.back()->slot = static_cast<uint32_t>(items_.size() - 1);
    }
    Item* item = spare_.back();
    for (Table* table : tables_) table->reset(item->slot);
    spare_.pop_back();
    return item;
  }

  void recycle(Item* item) {
    const uint32_t slot = item->slot;
    std::destroy_at(item);
    (new (item) Item)->slot = slot;  // Item() would first zero all of its inline storage
    spare_.push_back(item);
  }

  size_t in_use() const { return items_.size() - spare_.size(); }

 private:
  template <class, class>
  friend class SideTable;

  std::deque<Item> items_;
  std::vector<Item*> spare_;
  std::vector<Table*> tables_;
  std::vector<Table*> self_cleaning_;
};

// A new item's facts start as Facts(). A reference to them holds until the next item is made.
template <class Item, class Facts>
class SideTable final : private Slots<Item>::Table {
 public:
  // An owner that leaves Facts() behind for each item that ends can say so, which saves some work for each new one.
  explicit SideTable(Slots<Item>& slots, bool is_self_cleaning = false)
      : registry_(is_self_cleaning ? slots.self_cleaning_ : slots.tables_), facts_(slots.items_.size()) {
    registry_.push_back(this);
  }
  SideTable(const SideTable&) = delete;
  SideTable& operator=(const SideTable&) = delete;
  ~SideTable() override { std::erase(registry_, static_cast<typename Slots<Item>::Table*>(this)); }

  Facts& operator[](const Item& item) { return facts_[item.slot]; }
  const Facts& operator[](const Item& item) const { return facts_[item.slot]; }

 private:
  void reset(uint32_t slot) override {
    if (slot == facts_.size()) return void(facts_.emplace_back());
    std::destroy_at(&facts_[slot]);
    std::construct_at(&facts_[slot]);
  }

  std::vector<typename Slots<Item>::Table*>& registry_;
  std::vector<Facts> facts_;
};

}  // namespace remat::internal
