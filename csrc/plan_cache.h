// A bounded, thread-safe map from keys to plans. It drops the least recently used.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "plan.h"

namespace steadfuse {

class PlanCache {
 public:
  // Shared, so that a plan outlives its eviction while another thread runs it.
  using PlanPtr = std::shared_ptr<const Plan>;

  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  PlanPtr find(const Words& key) {
    std::lock_guard lock(mutex_);
    auto found = index_.find(bytes(key));
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  void insert(const Words& key, PlanPtr plan) {
    std::lock_guard lock(mutex_);
    if (index_.count(bytes(key))) return;  // Another thread planned the same call.
    entries_.emplace_front(key, std::move(plan));
    index_.emplace(bytes(entries_.front().first), entries_.begin());
    if (entries_.size() > capacity_) {
      index_.erase(bytes(entries_.back().first));
      entries_.pop_back();
    }
  }

 private:
  using Entries = std::list<std::pair<Words, PlanPtr>>;

  static std::string_view bytes(const Words& key) {
    return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)};
  }

  const size_t capacity_;
  std::mutex mutex_;
  Entries entries_;  // Most recently used first. Owns the bytes that `index_` points at.
  std::unordered_map<std::string_view, Entries::iterator> index_;
};

}  // namespace steadfuse
