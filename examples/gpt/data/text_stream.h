#pragma once

#include <functional>
#include <vector>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {

/// Turns tokens' bytes into text, and holds back what may yet become a character or a stop string.
class TextStream {
 public:
  /// Gets each new piece, and returns whether to go on.
  using Sink = std::function<bool(std::string_view)>;

  TextStream(bool raw_bytes, const std::vector<std::string>& stops, Sink sink)
      : raw_bytes_(raw_bytes), stops_(stops), sink_(std::move(sink)) {}

  /// Returns whether to go on.
  bool add(std::string_view bytes) {
    unfinished_ += bytes;
    take(unfinished_.size() - (raw_bytes_ ? 0 : unfinished_utf8(unfinished_)));
    send_up_to(ended_ ? text_.size() : start_of_possible_stop());
    return !ended_;
  }

  std::string finish() {
    if (!ended_) {
      take(unfinished_.size());
      send_up_to(text_.size());
    }
    return text_.substr(0, sent_);
  }

 private:
  /// Moves bytes to the text, and cuts that at the first stop string.
  void take(size_t count) {
    const std::string bytes = unfinished_.substr(0, count);
    unfinished_.erase(0, count);
    text_ += raw_bytes_ ? bytes : repair_utf8(bytes);
    size_t end = text_.size();
    for (const std::string& stop : stops_) end = std::min(end, text_.find(stop, sent_));
    ended_ = end < text_.size();
    text_.resize(end);
  }

  size_t start_of_possible_stop() const {
    for (size_t start = sent_; start < text_.size(); ++start) {
      const std::string_view tail = std::string_view(text_).substr(start);
      for (const std::string& stop : stops_) {
        if (stop.starts_with(tail)) return start;
      }
    }
    return text_.size();
  }

  void send_up_to(size_t end) {
    if (end > sent_ && sink_ && !sink_(std::string_view(text_).substr(sent_, end - sent_))) ended_ = true;
    sent_ = end;
  }

  bool raw_bytes_;
  const std::vector<std::string>& stops_;
  Sink sink_;
  std::string unfinished_;
  std::string text_;
  size_t sent_ = 0;
  bool ended_ = false;
};

}  // namespace flashgrad::gpt::detail
