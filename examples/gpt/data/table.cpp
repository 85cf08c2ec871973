#include "table.h"

#include <csv.h>
#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "../util/strings.h"
#include "items.h"

namespace flashgrad::gpt::detail {
namespace {

/// How far down a header is looked for, so that a large file without one is refused quickly.
constexpr int64_t last_header_line = 1000;

struct Dialect {
  char delimiter;
  unsigned char quote = '"';
};
/// No UTF-8 has this byte.
constexpr unsigned char no_quote = 0xFF;

struct TableRow {
  int64_t line = 0;  ///< where it begins
  std::vector<std::string> cells{};
  bool has_quote = false;
  bool has_unmatched_quote = false;  ///< an unmatched quote, so the cells are unknown
};
/// Returns whether to go on.
using RowVisitor = std::function<bool(TableRow&)>;

/// Wraps libcsv, and feeds it a line at a time so that each row knows its line number.
class RowParser {
 public:
  explicit RowParser(Dialect dialect) : dialect_(dialect) { start(); }
  ~RowParser() { csv_free(&parser_); }
  RowParser(const RowParser&) = delete;
  RowParser& operator=(const RowParser&) = delete;

  /// The rows that these bytes complete. Only the last of them may be a line end.
  std::vector<TableRow> add(std::string_view bytes) {
    if (row_.line == 0 && bytes != "\n") row_.line = line_;
    if (bytes.ends_with('\n')) ++line_;
    if (bytes.find('"') != bytes.npos) row_.has_quote = true;
    while (!(bytes = bytes.substr(parse(bytes))).empty()) {
      if (csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
      if (parser_.quoted != 0) {
        give_up_row();
        break;
      }
      // Within a cell that no quote has opened, one is a character like any other, as in 5" disk.
      csv_set_opts(&parser_, 0);
      bytes.remove_prefix(parse(bytes.substr(0, 1)));
      csv_set_opts(&parser_, strict);
    }
    return std::exchange(rows_, {});
  }

  std::vector<TableRow> finish() {
    if (csv_fini(&parser_, end_cell, end_row, this) != 0) give_up_row();
    return std::move(rows_);
  }

  int64_t cell_bytes() { return static_cast<int64_t>(csv_get_buffer_size(&parser_)); }

 private:
  static constexpr unsigned char strict = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL;

  void start() {
    csv_init(&parser_, strict);
    csv_set_delim(&parser_, dialect_.delimiter);
    csv_set_quote(&parser_, dialect_.quote);
    csv_set_blk_size(&parser_, 1 << 16);
    if (dialect_.delimiter == '\t') csv_set_space_func(&parser_, [](unsigned char c) { return c == ' ' ? 1 : 0; });
  }

  size_t parse(std::string_view bytes) {
    return csv_parse(&parser_, bytes.data(), bytes.size(), end_cell, end_row, this);
  }

  void give_up_row() {
    rows_.push_back({.line = std::exchange(row_, {}).line, .has_unmatched_quote = true});
    csv_free(&parser_);
    start();
  }

  static void end_cell(void* bytes, size_t size, void* self) {
    static_cast<RowParser*>(self)->row_.cells.emplace_back(static_cast<const char*>(bytes), size);
  }
  static void end_row(int /*terminator*/, void* self) {
    auto& parser = *static_cast<RowParser*>(self);
    parser.rows_.push_back(std::exchange(parser.row_, {}));
  }

  Dialect dialect_;
  csv_parser parser_{};
  int64_t line_ = 1;
  TableRow row_;
  std::vector<TableRow> rows_;
};

/// Returns whether the visitor took them all.
bool for_each_row(const TextReader& read, const std::string& file, Dialect dialect, const RowVisitor& visit) {
  const int64_t longest = longest_item_allowed();
  RowParser parser(dialect);
  bool goes_on = true;
  const auto take = [&](std::vector<TableRow> rows) {
    for (TableRow& row : rows) goes_on = goes_on && visit(row);
  };
  read([&](std::string_view piece) {
    while (goes_on && !piece.empty()) {
      const std::string_view line = piece.substr(0, std::min(piece.find('\n'), piece.size() - 1) + 1);
      piece.remove_prefix(line.size());
      take(parser.add(line));
    }
    if (parser.cell_bytes() > longest) refuse_long_item("a cell of " + file, longest);
    return goes_on;
  });
  take(parser.finish());
  return goes_on;
}

/// The name without letter case, white space or invisible characters, for loose matching.
std::string folded_name(std::string_view name) {
  std::string text = repair_utf8(name);
  utf8proc_uint8_t* bytes = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &bytes,
                                 static_cast<utf8proc_option_t>(UTF8PROC_CASEFOLD | UTF8PROC_COMPOSE | UTF8PROC_COMPAT |
                                                                UTF8PROC_IGNORE | UTF8PROC_STRIPCC));
  const AtScopeEnd release([bytes] { std::free(bytes); });
  if (size >= 0) text.assign(bytes, bytes + size);
  std::erase(text, ' ');
  return text;
}

/// The places of the names that are spelled as `wanted[which]`, or else of those that look like it.
std::vector<size_t> places_of(std::span<const std::string> names, const TwoCells& wanted, size_t which) {
  std::vector<size_t> places;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == wanted[which]) places.push_back(i);
  }
  if (!places.empty()) return places;
  const std::string folded = folded_name(wanted[which]);
  // Two wanted names that look alike would find the same one.
  if (folded == folded_name(wanted[1 - which])) return {};
  for (size_t i = 0; i < names.size(); ++i) {
    if (folded_name(names[i]) == folded) places.push_back(i);
  }
  return places;
}

bool is_filled(const std::string& cell) { return !cell.empty(); }

struct TableHeader {
  Dialect dialect;
  TableRow row;
};

/// For an error, the row that is most like a header: one that has either name, or else the fullest of those with the
/// commonest delimiter and width.
class HeaderGuess {
 public:
  void add(char delimiter, const TableRow& row, bool has_a_name) {
    const int64_t filled = std::ranges::count_if(row.cells, is_filled);
    if (filled == 0) return;
    Kind& kind = kinds_[{delimiter, row.cells.size(), has_a_name}];
    kind.rank = {has_a_name, row.cells.size() > 1, std::get<2>(kind.rank) + 1};
    if (filled > std::ranges::count_if(kind.fullest.cells, is_filled)) kind.fullest = row;
  }

  /// Null if no row had a cell.
  const TableRow* row() const {
    const auto best = std::ranges::max_element(kinds_, {}, [](const auto& kind) { return kind.second.rank; });
    return best == kinds_.end() ? nullptr : &best->second.fullest;
  }

 private:
  struct Kind {
    std::tuple<bool, bool, int64_t> rank;
    TableRow fullest;
  };

  std::map<std::tuple<char, size_t, bool>, Kind> kinds_;
};

/// The earliest row that has both names, under any delimiter. A later match under another delimiter is data.
TableHeader find_header(const TextReader& read, const std::string& file, const TwoCells& columns) {
  const auto has = [&](const TableRow& row, size_t which) { return !places_of(row.cells, columns, which).empty(); };
  std::optional<TableHeader> header;
  HeaderGuess guess;
  for (const char delimiter : {',', ';', '\t', '|'}) {
    for_each_row(read, file, {delimiter}, [&](const TableRow& row) {
      if (header && row.line >= header->row.line) return false;
      if (has(row, 0) && has(row, 1)) header = {{delimiter}, row};
      guess.add(delimiter, row, has(row, 0) || has(row, 1));
      return row.line < last_header_line;
    });
  }
  if (header) return *header;
  const TableRow* row = guess.row();
  if (row == nullptr)
    fail("{} has no rows: it is blank, or its quotes do not close before a comma, a semicolon, a tab or a |", file);
  fail("{} has no column \"{}\"; its line {} has {}. --items pairs:INPUT,ANSWER takes two names from the header", file,
       columns[has(*row, 0) ? 1 : 0], row->line, quoted_names(row->cells));
}

}  // namespace

std::vector<std::string> cells_of(std::string_view row) {
  std::vector<std::string> cells;
  for_each_row([&](const auto& take) { take(row); }, "", {','},
               [&](const TableRow& each) {
                 std::ranges::copy(each.cells, std::back_inserter(cells));
                 return true;
               });
  return cells;
}

std::optional<size_t> find_name(std::span<const std::string> names, const TwoCells& wanted, size_t which) {
  const std::vector<size_t> places = places_of(names, wanted, which);
  if (places.size() > 1) fail("has the name \"{}\" twice; rename one", wanted[which]);
  return places.empty() ? std::nullopt : std::optional(places[0]);
}

std::string quoted_names(std::span<const std::string> names) {
  constexpr size_t most_bytes = 400;
  std::string line;
  for (const std::string& name : names) line += fmt::format("{}\"{}\"", line.empty() ? "" : ", ", on_one_line(name));
  return repair_utf8(line.size() > most_bytes ? line.substr(0, most_bytes) + "..." : line);
}

void read_table(const TextReader& read, const std::string& file, const TwoCells& columns,
                const std::function<void(int64_t, TwoCells)>& visit) {
  TableHeader header = find_header(read, file, columns);
  const auto is_well_quoted = [&](const TableRow& row) {
    return row.line <= header.row.line || !row.has_unmatched_quote;
  };
  // Spreadsheets quote the cells of a TSV file, but most programs write them as they are, and the names too.
  const bool may_be_plain = header.dialect.delimiter == '\t' && !header.row.has_quote;
  if (may_be_plain && !for_each_row(read, file, header.dialect, is_well_quoted)) header.dialect.quote = no_quote;

  const std::vector<std::string>& names = header.row.cells;
  const std::array places = explaining(fmt::format("{}: line {} ", file, header.row.line), [&] {
    return std::array{find_name(names, columns, 0).value_or(0), find_name(names, columns, 1).value_or(0)};
  });
  size_t first_width = 0;
  for_each_row(read, file, header.dialect, [&](TableRow& row) {
    if (!is_well_quoted(row)) {
      fail("{}: line {} opens a quote that does not close at the end of its cell. Within quotes, write one as \"\"",
           file, row.line);
    }
    std::vector<std::string>& cells = row.cells;
    // Files that were joined repeat their header.
    if (row.line <= header.row.line || cells == names || std::ranges::none_of(cells, is_filled)) return true;
    if (std::ranges::is_permutation(cells, names)) {
      fail(
          "{}: line {} has the header's names in another order. If files were joined there, give them to --data "
          "apart; if it is a pair, rename the columns",
          file, row.line);
    }
    if (first_width == 0) first_width = cells.size();
    // Empty cells at the end are harmless, unless an unquoted delimiter may have pushed an unused one there.
    const bool may_be_shifted = cells.size() > first_width && std::ranges::max(places) + 1 < names.size();
    if (cells.size() > names.size() &&
        (may_be_shifted || std::any_of(cells.begin() + std::ssize(names), cells.end(), is_filled))) {
      fail("{}: line {} has {} cells, but the header has {}. A cell that holds the delimiter must stand in quotes",
           file, row.line, cells.size(), names.size());
    }
    cells.resize(names.size());
    visit(row.line, {std::move(cells[places[0]]), std::move(cells[places[1]])});
    return true;
  });
}

}  // namespace flashgrad::gpt::detail
