#include "change_detection.h"

#include <bit>
#include <string_view>

namespace flashgrad::detail {

uint64_t digest_of(const Tensor& x) {
  const Tensor values = dense(x);
  const View view = view_of(values);
  return std::hash<std::string_view>()({view.as<char>(), static_cast<size_t>(view.bytes())});
}

VersionStamp::VersionStamp(const Tensor& x) {
  if (!x.defined()) return;
  version_ = x.impl().storage->version;
  if (x.impl().storage->exposed) digest_ = digest_of(x);
}

ReadLog*& ReadLog::active() {
  thread_local ReadLog* current = nullptr;
  return current;
}

void ReadLog::note(const std::shared_ptr<Storage>& storage) {
  if (predates(*storage) && !storage->is_cache)
    reads_.try_emplace(storage->created_at, Read{storage, storage->version});
}

void ReadLog::note(double number) { numbers_ = std::rotl(numbers_, 23) * 31 + std::bit_cast<uint64_t>(number); }

void ReadLog::close() {
  end_ = Storage::now();
  for (auto& [created_at, read] : reads_) {
    const auto storage = read.storage.lock();
    if (storage && storage->version != read.version) read.version.reset();
  }
}

bool ReadLog::repeated_by(const ReadLog& later) const {
  const auto is_same = [&](const auto& entry) {
    const auto& [created_at, read] = entry;
    const auto first = reads_.find(created_at);
    if (first == reads_.end()) return created_at >= begin_ && created_at < end_;
    return !first->second.version || first->second.version == read.version;
  };
  return numbers_ == later.numbers_ && std::all_of(later.reads_.begin(), later.reads_.end(), is_same);
}

BackwardWatch*& BackwardWatch::active() {
  thread_local BackwardWatch* current = nullptr;
  return current;
}

void BackwardWatch::note(const Tensor& x) {
  const Storage& storage = *x.impl().storage;
  if (storage.created_at >= forward_end_ || storage.is_cache) return;
  const bool is_changed = storage.changed_at >= forward_end_;
  const bool is_from_forward = storage.created_at >= forward_begin_ && is_floating(x.dtype());
  if (!is_changed && !is_from_forward) return;
  const auto shares_memory = [&](const Tensor& y) { return y.defined() && y.impl().storage.get() == &storage; };
  if (std::ranges::any_of(*given_[0], shares_memory) || std::ranges::any_of(*given_[1], shares_memory)) return;
  if (is_changed) changed_.push_back(x);
  left_the_graph_ = left_the_graph_ || is_from_forward;
}

Tensor BackwardWatch::changed_tensor() const {
  // What the function itself writes, such as a running total, is meant to change.
  const auto found =
      std::ranges::find_if(changed_, [&](const Tensor& x) { return x.impl().storage->changed_at < backward_begin_; });
  return found == changed_.end() ? Tensor() : *found;
}

}  // namespace flashgrad::detail
