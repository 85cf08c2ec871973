#include "text.h"

#include <flashgrad/kernels/error.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>

#include "decoder.h"
#include "utf8.h"

namespace flashgrad::gpt {

namespace fs = std::filesystem;

namespace {

constexpr size_t piece_bytes = 1 << 16;

/// Gets a piece of a file, and returns whether it wants the next.
using ByteVisitor = std::function<bool(std::string_view)>;

/// FNV-1a, over characters instead of bytes.
struct Hash {
  uint64_t value = 0xCBF29CE484222325;
  void add(uint64_t symbol) { value = (value ^ symbol) * 0x100000001B3; }
};

[[noreturn]] void fail_to_read(const fs::path& path, const std::error_code& error) {
  throw Error(fmt::format("cannot read {}: {}", path.string(), error.message()));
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

/// Why something inside a folder is left out whatever it holds, or null.
const char* reason_to_skip(const fs::directory_entry& entry, const fs::path& exclude) {
  std::error_code ignored;
  if (entry.path().filename().string().starts_with('.')) return "hidden";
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

/// What the files may hold together. Two bytes a token then fit in memory.
class SizeLimit {
 public:
  explicit SizeLimit(int64_t max_bytes)
      : limit_(max_bytes > 0 ? max_bytes : int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE) / 2),
        note_(max_bytes > 0 ? "" : " (half of this machine's memory)") {}

  void add(const fs::path& path, uintmax_t bytes) {
    total_ += bytes;
    if (total_ <= limit_) return;
    throw Error(fmt::format("the text is too large: with {} it reaches {} bytes, and the limit is {}{}", path.string(),
                            total_, limit_, note_));
  }

 private:
  uintmax_t limit_;
  const char* note_;
  uintmax_t total_ = 0;
};

}  // namespace

const char* name(Encoding encoding) {
  constexpr const char* names[] = {"auto", "utf-8", "utf-16", "windows-1252", "bytes"};
  return names[static_cast<int>(encoding)];
}

Encoding parse_encoding(std::string_view name) {
  static const std::map<std::string, Encoding> spellings = {
      {"auto", Encoding::automatic},     {"utf8", Encoding::utf8},           {"utf16", Encoding::utf16},
      {"bytes", Encoding::bytes},        {"cp1252", Encoding::windows1252},  {"windows1252", Encoding::windows1252},
      {"latin1", Encoding::windows1252}, {"iso88591", Encoding::windows1252}};
  std::string key;
  for (const unsigned char c : name) {
    if (c != '-' && c != '_') key += static_cast<char>(std::tolower(c));
  }
  if (const auto found = spellings.find(key); found != spellings.end()) return found->second;
  throw Error(fmt::format("--encoding must be auto, utf-8, utf-16, windows-1252 or bytes, not \"{}\"", name));
}

/// One file, or content in memory that stands for one.
struct Text::Source {
  fs::path path;
  std::optional<std::string> content;
  detail::Format format = detail::Format::utf8;
  /// As first read, to notice a change.
  int64_t size = 0;
  Hash hash;

  void for_each_bytes(const ByteVisitor& visit) const {
    if (!content) return read_pieces(path, visit);
    for (size_t at = 0; at < content->size(); at += piece_bytes) {
      if (!visit(std::string_view(*content).substr(at, piece_bytes))) return;
    }
  }

  void for_each_piece(const std::function<void(std::u32string_view)>& visit) const {
    detail::Decoder decoder(format, path.string());
    for_each_bytes([&](std::string_view bytes) {
      visit(decoder.decode(bytes));
      return true;
    });
    decoder.finish();
  }

  /// Sets the format. Returns what the file is if it is not text, and otherwise nothing.
  std::string sniff(Encoding encoding) {
    detail::Sniffed sniffed;
    for_each_bytes([&](std::string_view bytes) {
      sniffed = detail::sniff(bytes.substr(0, detail::sniffed_bytes), encoding, path.string());
      return false;
    });
    format = sniffed.format;
    return sniffed.binary;
  }

  bool is_utf8() const {
    std::string pending;
    for_each_bytes([&](std::string_view bytes) {
      pending += bytes;
      pending.erase(0, detail::valid_utf8_prefix(pending));
      return pending.size() == detail::unfinished_utf8(pending);
    });
    return pending.empty();
  }

  /// A pipe can be read only once, so its bytes are kept. A device that gives no text is not read for ever.
  void keep_in_memory(Encoding encoding, SizeLimit& limit) {
    content.emplace();
    read_pieces(path, [&](std::string_view bytes) {
      limit.add(path, bytes.size());
      const bool is_first = content->empty();
      *content += bytes;
      return !is_first || encoding != Encoding::automatic || sniff(encoding).empty();
    });
  }
};

Text Text::read(const std::vector<fs::path>& paths, const TextOptions& options) {
  if (paths.empty()) throw Error("no file or folder was given to read");
  Text text;
  text.name_ = paths[0].string() + (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
  text.is_bytes_ = options.encoding == Encoding::bytes;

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
  SizeLimit limit(options.max_bytes);
  for (const auto& [path, in_folder] : candidates) {
    const auto source = std::make_shared<Source>(Source{path});
    std::error_code not_regular;
    const uintmax_t bytes = file_size(path, not_regular);
    if (not_regular) source->keep_in_memory(options.encoding, limit);
    const std::string binary = source->sniff(options.encoding);
    if (!binary.empty() && in_folder) {
      text.skipped_.push_back({path, binary});
      continue;
    }
    if (!binary.empty() && options.encoding == Encoding::automatic) {
      throw Error(fmt::format("{} is not plain text: it is {}. To learn its bytes as they are, give --encoding bytes",
                              path.string(), binary));
    }
    if (!not_regular) limit.add(path, bytes);
    text.sources_.push_back(source);
  }
  if (text.sources_.empty()) {
    const auto& skipped = text.skipped_;
    const std::string note = skipped.empty() ? ""
                                             : fmt::format(": {} skipped, such as {} ({})", skipped.size(),
                                                           skipped.back().path.string(), skipped.back().reason);
    throw Error(fmt::format("there is no text file in {}{}", text.name_, note));
  }
  text.scan();
  return text;
}

Text Text::from_string(std::string content, std::string name, Encoding encoding) {
  Text text;
  text.name_ = std::move(name);
  text.is_bytes_ = encoding == Encoding::bytes;
  text.sources_ = {std::make_shared<Source>(Source{text.name_, std::move(content)})};
  text.sources_[0]->sniff(encoding);
  text.scan();
  return text;
}

void Text::scan() {
  std::vector<int64_t> counts(256);
  Hash whole;
  for (const auto& source : sources_) {
    // Windows-1252 text is all but never valid UTF-8 by chance, so such a file is UTF-8 among others that are not.
    if (source->format == detail::Format::windows1252 && source->is_utf8()) source->format = detail::Format::utf8;
    source->for_each_piece([&](std::u32string_view piece) {
      Hash of_all = whole;  // copies, which can stay in registers
      Hash of_file = source->hash;
      for (const char32_t character : piece) {
        if (character >= counts.size()) counts.resize(size_t{character} + 1);
        ++counts[character];
        of_all.add(character);
        of_file.add(character);
      }
      whole = of_all;
      source->hash = of_file;
      source->size += static_cast<int64_t>(piece.size());
    });
    size_ += source->size;
  }
  for (char32_t character = 0; character < counts.size(); ++character) {
    if (counts[character] > 0) counts_[character] = counts[character];
  }
  fingerprint_ = fmt::format("{:016x}", whole.value);
}

std::vector<fs::path> Text::files() const {
  std::vector<fs::path> paths;
  paths.reserve(sources_.size());
  for (const auto& source : sources_) paths.push_back(source->path);
  return paths;
}

void Text::for_each_piece(const std::function<void(std::u32string_view)>& visit) const {
  for (const auto& source : sources_) {
    const auto check_unchanged = [&](bool holds) {
      if (!holds) throw Error(fmt::format("{} changed while it was being read", source->path.string()));
    };
    int64_t size = 0;
    Hash hash;
    source->for_each_piece([&](std::u32string_view piece) {
      size += static_cast<int64_t>(piece.size());
      check_unchanged(size <= source->size);
      Hash so_far = hash;
      for (const char32_t character : piece) so_far.add(character);
      hash = so_far;
      visit(piece);
    });
    check_unchanged(size == source->size && hash.value == source->hash.value);
  }
}

}  // namespace flashgrad::gpt
