// The user's text, as they saved it. docs/data.md has the rules and the limits.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace flashgrad::gpt {

/// What --encoding means, in any case and under the usual other spellings: "auto", "bytes", or a name for iconv. Throws
/// with the choices.
std::string parse_encoding(const std::string& name);

struct TextOptions {
  std::string encoding = "auto";  ///< as --encoding takes it
  /// The most that the files may hold together. 0 stands for half of this machine's memory.
  int64_t max_bytes = 0;
  /// A folder to leave out wherever it is met, such as the one that a run writes to.
  std::filesystem::path exclude;
  /// What --items takes, as in "lines". The text is then its items alone, without what stands between them.
  std::string items = "none";
  /// The files of the validation text. Inside a folder they are skipped, and so are their links and copies.
  std::vector<std::filesystem::path> held_out{};
};

/// Something inside a folder that was left out.
struct SkippedFile {
  std::filesystem::path path;
  std::string reason;  ///< as in "a binary file"
};

/// A sequence of characters: Unicode code points, or under the encoding "bytes" the bytes themselves. It stays on the
/// disk, so that only its tokens ever take memory.
class Text {
 public:
  /// Reads and checks files, and folders with all that is below them. They may be empty.
  static Text read(const std::vector<std::filesystem::path>& paths, const TextOptions& options = {});
  /// Decodes `content` as it would a file's. Messages call it `name`.
  static Text from_string(std::string content, std::string name = "the text", const std::string& encoding = "utf-8");

  /// In characters.
  int64_t size() const { return size_; }
  bool is_bytes() const { return is_bytes_; }
  /// 0 for a text that was not read as items.
  int64_t item_count() const { return item_count_; }
  /// The --items rule that it was read with, as in "lines".
  const std::string& items() const { return items_; }
  /// How often each character occurs.
  const std::map<char32_t, int64_t>& counts() const { return counts_; }
  /// 16 hexadecimal digits that depend on the characters alone, not on file names, encodings or line ends.
  const std::string& fingerprint() const { return fingerprint_; }
  /// For messages: the first path, and how many more there were.
  const std::string& name() const { return name_; }
  /// Each with the fingerprint of its own characters, in the order of reading.
  std::vector<std::pair<std::filesystem::path, std::string>> files() const;
  const std::vector<SkippedFile>& skipped() const { return skipped_; }
  /// Notes for the user, one line each: the skipped files, and any that may be in another encoding.
  std::vector<std::string> notices() const;

  /// Hands over all the characters, a piece or an item at a time. Throws if a file has changed since `read`.
  void for_each_piece(const std::function<void(std::u32string_view)>& visit) const;

 private:
  struct Source;

  Text() = default;
  void scan();

  std::vector<std::shared_ptr<Source>> sources_;
  std::vector<SkippedFile> skipped_;
  std::map<char32_t, int64_t> counts_;
  std::string name_;
  std::string items_ = "none";
  std::string fingerprint_;
  int64_t size_ = 0;
  int64_t item_count_ = 0;
  bool is_bytes_ = false;
};

}  // namespace flashgrad::gpt
