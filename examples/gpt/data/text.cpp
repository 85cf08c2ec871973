#include "text.h"

#include <flashgrad/kernels/device.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <set>
#include <utility>

#include "../util/strings.h"
#include "decoder.h"
#include "dialogues.h"
#include "hash.h"
#include "items.h"

namespace flashgrad::gpt {

namespace fs = std::filesystem;

namespace {

constexpr size_t piece_bytes = 1 << 16;

using detail::ByteVisitor;
using detail::Hash;

/// Follows each item in a fingerprint. It is no character.
constexpr uint64_t item_end = 0x110000;

[[noreturn]] void fail_to_read(const fs::path& path, const std::error_code& error) {
  fail("cannot read {}: {}", path.string(), error.message());
}

void read_pieces(const fs::path& path, const ByteVisitor& visit) {
  std::ifstream file(path, std::ios::binary);
  std::string piece(piece_bytes, '\0');
  while (file) {
    file.read(piece.data(), piece_bytes);
    if (!file.bad() && !visit({piece.data(), static_cast<size_t>(file.gcount())})) return;
  }
  if (!file.eof()) fail_to_read(path, {errno, std::generic_category()});
}

struct Candidate {
  fs::path path;
  bool in_folder;
};

/// Why a folder's entry is skipped regardless of its content, or null.
const char* reason_to_skip(const fs::directory_entry& entry, const fs::path& exclude) {
  std::error_code ignored;
  if (entry.path().filename().string().starts_with('.')) return "hidden";
  for (const char* stream : {"/dev/stdout", "/dev/stderr"}) {
    if (entry.is_regular_file(ignored) && equivalent(entry.path(), stream, ignored)) return "this program's output";
  }
  if (!entry.is_directory(ignored)) return entry.is_regular_file(ignored) ? nullptr : "not a regular file";
  if (entry.is_symlink(ignored)) return "a link to a folder";
  // A run's files change as it trains, so a run that learned from them could never be resumed.
  const bool is_run = equivalent(entry.path(), exclude, ignored) || exists(entry.path() / "last.safetensors", ignored);
  return is_run ? "a run's folder" : nullptr;
}

void list_folder(const fs::path& folder, const fs::path& exclude, std::vector<Candidate>& found,
                 std::vector<SkippedFile>& skipped) {
  std::vector<fs::directory_entry> entries;
  try {
    entries.assign(fs::directory_iterator(folder), {});
  } catch (const fs::filesystem_error& error) {
    fail_to_read(folder, error.code());
  }
  std::sort(entries.begin(), entries.end());
  for (const fs::directory_entry& entry : entries) {
    if (const char* reason = reason_to_skip(entry, exclude)) {
      skipped.push_back({entry.path(), reason});
    } else if (entry.is_directory()) {
      list_folder(entry.path(), exclude, found, skipped);
    } else {
      found.push_back({entry.path(), true});
    }
  }
}

uint64_t hash_file(const fs::path& path) {
  Hash hash;
  read_pieces(path, [&](std::string_view bytes) {
    hash.add_bytes(bytes);
    return true;
  });
  return hash.value;
}

/// The files' hashes, by file size, so that a file of any other size need not be read to compare it.
std::map<uintmax_t, std::set<uint64_t>> hashes_by_size(const std::vector<fs::path>& paths) {
  std::map<uintmax_t, std::set<uint64_t>> hashes;
  for (const fs::path& path : paths) {
    if (is_regular_file(path)) hashes[file_size(path)].insert(hash_file(path));
  }
  return hashes;
}

/// Limits the files' total size, so that their tokens fit in memory: 2 bytes each, or 12 while pairs or chats are
/// collected.
class SizeLimit {
 public:
  SizeLimit(int64_t max_bytes, bool has_answers) : max_bytes_(max_bytes), has_answers_(has_answers) {}

  /// `kept` bytes, from a pipe, stay in memory beside their tokens, and take double while their buffer grows.
  void add(const fs::path& path, uintmax_t bytes, bool kept = false) {
    total_ += bytes;
    const auto [share, note] = has_answers_ ? std::pair(16, " (for pairs and chats, a 16th of the available memory)")
                               : kept       ? std::pair(4, " (for a pipe, a quarter of the available memory)")
                                            : std::pair(2, " (half of the available memory)");
    const uintmax_t limit = max_bytes_ > 0 ? max_bytes_ : memory_ / share;
    if (total_ <= limit) return;
    fail("the text is too large: with {} it reaches {} bytes, and the limit is {}{}", path.string(), total_, limit,
         max_bytes_ > 0 ? "" : note);
  }

 private:
  int64_t max_bytes_;
  bool has_answers_;
  int64_t memory_ = device_info(Device::cpu).memory_bytes;
  uintmax_t total_ = 0;
};

/// If the extension suggests JSON or CSV but `items` reads plain text, the end of a warning about that. Otherwise null.
const char* format_warning(const fs::path& path, const detail::ItemRule& items) {
  const std::string extension = detail::lowercased(path.extension());
  if (items.reads_fields()) return nullptr;
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json")
    return "its braces and escapes; --items jsonl:FIELD takes one field of each line";
  if (extension == ".csv" || extension == ".tsv") {
    return "its header, its quotes and every column; --items pairs:INPUT,ANSWER learns one column from another. To "
           "learn one alone, save it for --items lines, or as JSON lines for --items jsonl:FIELD";
  }
  return nullptr;
}

}  // namespace

/// One file, or content in memory that stands for one.
struct Text::Source {
  fs::path path;
  std::optional<std::string> content;
  detail::FileFormat format;
  /// As first read, to notice a change.
  int64_t size = 0;
  Hash hash;
  detail::ItemRule items;
  int64_t item_count = 0;
  detail::LeftOutRows left_out{};

  bool has_items() const { return items.kind != detail::ItemRule::none; }

  detail::ByteReader reader() const {
    return [this](const ByteVisitor& visit) {
      if (!content) return read_pieces(path, visit);
      for (size_t at = 0; at < content->size(); at += piece_bytes) {
        if (!visit(std::string_view(*content).substr(at, piece_bytes))) return;
      }
    };
  }

  /// Hands over the decoded pieces until `visit` returns false.
  void decode(const std::function<bool(std::u32string_view)>& visit) const {
    detail::Decoder decoder(format.charset, path.string());
    bool goes_on = true;
    reader()([&](std::string_view bytes) { return goes_on = visit(decoder.decode(bytes)); });
    if (goes_on) visit(decoder.finish());
  }

  /// Visits the decoded pieces, or the items if there is a rule for them.
  detail::LeftOutRows for_each_piece(const std::function<void(std::u32string_view)>& visit) const {
    const bool is_bytes = format.charset == detail::raw_bytes;
    if (items.has_answers())
      return detail::read_dialogues([this](const auto& take) { decode(take); }, path, items, is_bytes, visit);
    std::optional<detail::ItemSplitter> splitter;
    if (has_items()) splitter.emplace(items, path.string(), is_bytes, visit);
    decode([&](std::u32string_view piece) {
      splitter ? splitter->add(piece) : visit(piece);
      return true;
    });
    if (splitter) splitter->finish();
    return {};
  }

  void detect_format(const std::string& encoding) { format = detail::detect_format(reader(), encoding, path.string()); }

  /// A pipe can be read only once, so its bytes are kept. Reading stops at once for a binary stream such as /dev/zero.
  void keep_in_memory(const std::string& encoding, SizeLimit& limit) {
    content.emplace();
    read_pieces(path, [&](std::string_view bytes) {
      limit.add(path, bytes.size(), true);
      const bool is_first = content->empty();
      *content += bytes;
      if (is_first && encoding == "auto") detect_format(encoding);
      return format.binary.empty();
    });
  }
};

Text Text::read(const std::vector<fs::path>& paths, const TextOptions& options) {
  if (paths.empty()) throw Error("no file or folder was given to read");
  const std::string encoding = parse_encoding(options.encoding);
  const detail::ItemRule items(options.items);
  Text text;
  text.name_ = paths[0].string() + (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
  text.items_ = options.items;
  text.is_bytes_ = encoding == detail::raw_bytes;

  std::vector<Candidate> candidates;
  for (const fs::path& path : paths) {
    std::error_code error;
    const bool is_folder = is_directory(path, error);
    if (error) fail_to_read(path, error);
    if (is_folder) {
      list_folder(path, options.exclude, candidates, text.skipped_);
    } else {
      candidates.push_back({path, false});
    }
  }

  // Every file's kind and size is checked before any is read through, so that a refusal comes at once.
  SizeLimit limit(options.max_bytes, items.has_answers());
  const auto held_out = hashes_by_size(options.held_out);
  const int64_t longest_item = detail::longest_item_allowed();
  for (const auto& [path, in_folder] : candidates) {
    const auto source = std::make_shared<Source>(Source{.path = path, .items = items});
    std::error_code not_regular;
    const uintmax_t bytes = file_size(path, not_regular);
    if (in_folder && held_out.contains(bytes) && held_out.at(bytes).contains(hash_file(path))) {
      text.skipped_.push_back({path, "it is validation text"});
      continue;
    }
    if (not_regular) source->keep_in_memory(encoding, limit);
    source->detect_format(encoding);
    const std::string& binary = source->format.binary;
    if (!binary.empty() && in_folder) {
      text.skipped_.push_back({path, binary});
      continue;
    }
    if (!binary.empty() && encoding == "auto") {
      fail("{} is not plain text: it is {}. {}", path.string(), binary,
           items.kind == detail::ItemRule::pairs ? "Save its table as CSV or as JSON Lines"
           : items.reads_fields()                ? "Save it as JSON Lines"
                                                 : "To learn its bytes as they are, give --encoding bytes");
    }
    if (!binary.empty()) source->format.note = "seems to be " + binary + ", but is read as " + source->format.charset;
    if (!not_regular) limit.add(path, bytes);
    if (!not_regular && items.kind == detail::ItemRule::files && std::cmp_greater(bytes, longest_item)) {
      detail::refuse_long_item(fmt::format("{}, with its {} bytes,", path.string(), bytes), longest_item);
    }
    text.sources_.push_back(source);
  }
  if (text.sources_.empty()) {
    const auto& skipped = text.skipped_;
    const std::string note = skipped.empty() ? ""
                                             : fmt::format(": {} skipped, such as {} ({})", skipped.size(),
                                                           skipped.back().path.string(), skipped.back().reason);
    fail("there is no text file in {}{}", text.name_, note);
  }
  text.scan();
  if (items.kind == detail::ItemRule::pairs && text.item_count_ == 0)
    fail("{} has no row with both an input and an answer, under --items {}", text.name_, options.items);
  if (items.kind != detail::ItemRule::none && text.item_count_ == 0)
    fail("{} has no items: under --items {}, all of it is blank", text.name_, options.items);
  if (text.item_count_ >= UINT32_MAX)
    fail("{} has {} items, and the limit is {}", text.name_, text.item_count_, UINT32_MAX - 1);
  return text;
}

Text Text::from_string(std::string content, std::string name, const std::string& encoding) {
  Text text;
  text.name_ = std::move(name);
  text.is_bytes_ = parse_encoding(encoding) == detail::raw_bytes;
  text.sources_ = {std::make_shared<Source>(Source{text.name_, std::move(content)})};
  text.sources_[0]->detect_format(parse_encoding(encoding));
  text.scan();
  return text;
}

void Text::scan() {
  std::vector<int64_t> counts(256);
  Hash whole;
  for (const auto& source : sources_) {
    detail::prefer_utf8(source->reader(), source->format);
    source->left_out = source->for_each_piece([&](std::u32string_view piece) {
      Hash text_hash = whole;  // local copies can stay in registers
      Hash file_hash = source->hash;
      for (const char32_t character : piece) {
        if (character >= counts.size()) counts.resize(size_t{character} + 1);
        ++counts[character];
        text_hash.add(character);
        file_hash.add(character);
      }
      if (source->has_items()) {
        text_hash.add(item_end);
        file_hash.add(item_end);
        ++source->item_count;
      }
      whole = text_hash;
      source->hash = file_hash;
      source->size += static_cast<int64_t>(piece.size());
    });
    size_ += source->size;
    item_count_ += source->item_count;
  }
  for (char32_t character = 0; character < counts.size(); ++character) {
    if (counts[character] > 0 && character != detail::field_end) counts_[character] = counts[character];
  }
  fingerprint_ = fmt::format("{:016x}", whole.value);
}

std::vector<std::pair<fs::path, std::string>> Text::files() const {
  std::vector<std::pair<fs::path, std::string>> files;
  files.reserve(sources_.size());
  for (const auto& source : sources_) files.emplace_back(source->path, fmt::format("{:016x}", source->hash.value));
  return files;
}

std::vector<std::string> Text::notices() const {
  std::vector<std::string> lines;
  for (const SkippedFile& file : skipped_) lines.push_back("skipped " + file.path.string() + ": " + file.reason);
  for (const auto& source : sources_) {
    if (!source->format.note.empty()) lines.push_back(source->path.string() + " " + source->format.note);
    if (const auto [rows, first_line] = source->left_out; rows > 0) {
      lines.push_back(fmt::format("{}: left out {} row(s) with an empty input or answer, the first on line {}",
                                  source->path.string(), detail::with_commas(rows), first_line));
    }
  }
  std::set<std::string_view> formats;
  for (const auto& source : sources_) {
    const char* format = format_warning(source->path, source->items);
    if (format == nullptr || !formats.insert(format).second) continue;
    lines.push_back(source->path.string() + " is read as plain text, with " + format);
  }
  const auto is_uncut = [](const auto& source) {
    return source->items.kind == detail::ItemRule::separator && source->item_count <= 1;
  };
  if (std::ranges::all_of(sources_, is_uncut)) {
    lines.push_back("the separator cuts no file of " + name_ +
                    R"(, so each is one item. In a separator, \n is a line end and \\ a backslash)");
  }
  return lines;
}

void Text::for_each_piece(const std::function<void(std::u32string_view)>& visit) const {
  for (const auto& source : sources_) {
    const auto check_unchanged = [&](bool holds) {
      if (!holds) fail("{} changed while it was being read", source->path.string());
    };
    int64_t size = 0;
    Hash hash;
    source->for_each_piece([&](std::u32string_view piece) {
      size += static_cast<int64_t>(piece.size());
      check_unchanged(size <= source->size);
      Hash so_far = hash;
      for (const char32_t character : piece) so_far.add(character);
      if (source->has_items()) so_far.add(item_end);
      hash = so_far;
      visit(piece);
    });
    check_unchanged(size == source->size && hash.value == source->hash.value);
  }
}

}  // namespace flashgrad::gpt
