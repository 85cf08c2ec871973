// An .npy file is a magic string, a version (2 bytes), the header's length (2 or 4 bytes), a header in the form of a
// Python dict, and then the elements.
#include "npy.h"

#include <fmt/ranges.h>

#include <charconv>
#include <cstring>

#include "binary_file.h"

namespace flashgrad {
namespace detail {
namespace {

constexpr std::string_view npy_magic = "\x93NUMPY";
/// Far more than any array that we can load needs.
constexpr uint32_t max_npy_header_bytes = 1 << 20;

/// Works backwards, so that no element is overwritten before it is read.
template <class Stored, class Wide>
void widen_in_place(char* bytes, int64_t count) {
  for (int64_t i = count - 1; i >= 0; --i) {
    Stored stored = 0;
    std::memcpy(&stored, bytes + i * sizeof(Stored), sizeof(Stored));
    const Wide value = stored;  // NOLINT(bugprone-signed-char-misuse): int8 is a number
    std::memcpy(bytes + i * sizeof(Wide), &value, sizeof(Wide));
  }
}

void check_uint64_fits(char* bytes, int64_t count) {
  const auto* values = reinterpret_cast<const int64_t*>(bytes);
  const auto* large = std::find_if(values, values + count, [](int64_t value) { return value < 0; });
  if (large != values + count) fail("it holds the uint64 {}, which int64 cannot", static_cast<uint64_t>(*large));
}

struct NpyType {
  std::string_view code;  ///< a letter for the kind, and the size in bytes
  DType dtype;
  /// For a type that flashgrad has no dtype for: converts the file's elements to `dtype` in place.
  void (*convert)(char* bytes, int64_t count) = nullptr;

  int bytes() const { return code[1] - '0'; }
};

constexpr NpyType npy_types[] = {{"b1", boolean},
                                 {"u1", uint8},
                                 {"u2", uint16},
                                 {"i4", int32},
                                 {"i8", int64},
                                 {"f2", float16},
                                 {"f4", float32},
                                 {"f8", float64},
                                 {"i1", int32, widen_in_place<int8_t, int32_t>},
                                 {"i2", int32, widen_in_place<int16_t, int32_t>},
                                 {"u4", int64, widen_in_place<uint32_t, int64_t>},
                                 {"u8", int64, check_uint64_fits}};

/// `descr` is a type's code, after a sign for the byte order.
const NpyType& npy_type_of(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  for (const NpyType& type : npy_types) {
    if (type.code == code) return type;
  }
  constexpr std::pair<std::string_view, const char*> lacking[] = {
      {"c", "complex numbers"}, {"U", "strings"},   {"S", "strings"},        {"O", "Python objects"}, {"M", "dates"},
      {"m", "time spans"},      {"V", "raw bytes"}, {"f12", "long doubles"}, {"f16", "long doubles"}};
  std::string shown(descr.substr(0, 20));
  std::ranges::replace_if(
      shown, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  for (const auto& [start, kind] : lacking) {
    check(!code.starts_with(start), "it holds {} ('{}'), which flashgrad lacks", kind, shown);
  }
  fail("its dtype '{}' is unknown", shown);
}

/// As in {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
struct NpyHeader {
  const NpyType* type = nullptr;
  bool big_endian = false;
  bool fortran_order = false;
  Shape shape;
};

class NpyHeaderParser {
 public:
  explicit NpyHeaderParser(std::string_view text) : rest_(text) {}

  NpyHeader parse() {
    NpyHeader header;
    sequence("{", "}", [&] { entry(header); });
    skip_space();
    check(rest_.empty(), "the header is damaged: it goes on after its closing brace");
    check(header.type != nullptr && has_order_ && has_shape_,
          "the header is damaged: it needs 'descr', 'fortran_order' and 'shape'");
    return header;
  }

 private:
  void entry(NpyHeader& header) {
    const std::string_view key = quoted();
    expect(":");
    if (key == "descr") {
      check(!accept("["), "it holds a structured array; save each field as an array of its own");
      const std::string_view descr = quoted();
      header.type = &npy_type_of(descr);
      header.big_endian = descr.starts_with('>');
    } else if (key == "fortran_order") {
      header.fortran_order = accept("True");
      has_order_ = header.fortran_order || accept("False");
      check(has_order_, "the header is damaged: 'fortran_order' must be True or False");
    } else {
      check(key == "shape", "the header is damaged: it has a key other than 'descr', 'fortran_order' and 'shape'");
      Shape shape;
      sequence("(", ")", [&] {
        check(shape.size() < Shape::max_rank, "it has more than {} dimensions, the most for a tensor", Shape::max_rank);
        shape.push_back(size());
      });
      header.shape = shape;
      has_shape_ = true;
    }
  }

  /// Comma-separated items, with an optional trailing comma.
  template <class Item>
  void sequence(std::string_view open, std::string_view close, Item item) {
    expect(open);
    while (!accept(close)) {
      item();
      if (!accept(",")) return expect(close);
    }
  }

  std::string_view quoted() {
    const bool is_double = accept("\"");
    if (!is_double) expect("'");
    const size_t end = rest_.find(is_double ? '"' : '\'');
    check(end != std::string_view::npos, "the header is damaged: a string has no end");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  int64_t size() {
    skip_space();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    check(error != std::errc::result_out_of_range, "its shape is impossibly large");
    check(error == std::errc() && value >= 0, "the header is damaged: a size is negative or not a whole number");
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // Python 2's long integers
    return value;
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }
  bool accept(std::string_view token) {
    skip_space();
    const bool found = rest_.starts_with(token);
    if (found) rest_.remove_prefix(token.size());
    return found;
  }
  void expect(std::string_view token) { check(accept(token), "the header is damaged: it lacks a \"{}\"", token); }

  std::string_view rest_;
  bool has_order_ = false;
  bool has_shape_ = false;
};

/// Leaves `file` at the first element.
NpyHeader read_npy_header(InputFile& file) {
  check(file.total_bytes > 0, "it is empty");
  std::string start(std::min<size_t>(npy_magic.size(), file.total_bytes), '\0');
  file.read_bytes(start.data(), std::ssize(start));
  check(!start.starts_with("PK"), "it is a zip archive, as an .npz is; unzip it, and load the .npy files in it");
  check(npy_magic.starts_with(start), "it is not an .npy file");

  uint8_t version[2] = {};
  file.read_bytes(version, 2);
  check(version[0] >= 1 && version[0] <= 3 && version[1] == 0, "its format version is {}.{}, and not 1.0, 2.0 or 3.0",
        version[0], version[1]);
  uint32_t length = 0;
  file.read_bytes(&length, version[0] == 1 ? 2 : 4);
  check(length <= max_npy_header_bytes, "the header is damaged: it claims {} bytes", length);
  std::string text(length, '\0');
  file.read_bytes(text.data(), length);
  return NpyHeaderParser(text).parse();
}

template <int Bytes>
void reverse_each(char* bytes, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::reverse(bytes + i * Bytes, bytes + (i + 1) * Bytes);
}

Shape reversed(Shape shape) {
  std::reverse(shape.begin(), shape.end());
  return shape;
}

Tensor read_npy(const std::filesystem::path& path) {
  InputFile file(path);
  const NpyHeader header = read_npy_header(file);
  const NpyType& type = *header.type;
  const Shape& shape = header.shape;
  check(is_storable(shape), "its shape {} is impossibly large", shape);
  const int64_t count = shape.numel();
  const int64_t needed = count * type.bytes();
  const int64_t held = file.total_bytes - file.tellg();
  check(needed == held, "it is {}: its shape {} takes {} bytes, and it holds {}",
        needed > held ? "cut short" : "damaged, or has more than one array", shape, needed, held);

  const Tensor x = allocate(shape, type.dtype, Device::cpu);
  char* bytes = static_cast<char*>(view_of(x).data);
  if (type.convert != nullptr) {
    file.read_bytes(bytes, needed);
  } else {
    file.read_elements(x);
  }
  if (header.big_endian && type.bytes() > 1) {
    (type.bytes() == 2 ? reverse_each<2> : type.bytes() == 4 ? reverse_each<4> : reverse_each<8>)(bytes, count);
  }
  if (type.convert != nullptr) type.convert(bytes, count);
  return header.fortran_order ? copy_of(alias(x, shape, reversed(contiguous_strides(reversed(shape))))) : x;
}

}  // namespace
}  // namespace detail

Tensor load_npy(const std::filesystem::path& path) {
  using namespace detail;
  try {
    return read_npy(path);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(message("cannot load {}: {}", path.string(), error.what()));
  } catch (const Error& error) {
    fail("cannot load {}: {}", path.string(), error.what());
  }
}

void save_npy(const std::filesystem::path& path, const Tensor& tensor) {
  using namespace detail;
  check(tensor.defined(), "cannot write {}: the tensor is undefined", path.string());
  const DType dtype = tensor.dtype() == bfloat16 ? float32 : tensor.dtype();
  const NpyType& type = *std::ranges::find(npy_types, dtype, &NpyType::dtype);
  std::string header = fmt::format(
      "{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}", type.bytes() == 1 ? '|' : '<', type.code,
      fmt::join(tensor.shape().begin(), tensor.shape().end(), ", "), tensor.dim() == 1 ? "," : "");
  // The header ends in a newline, and the elements start at a multiple of 64 bytes.
  constexpr size_t prefix_bytes = npy_magic.size() + 4;
  header.resize((prefix_bytes + header.size() + 64) / 64 * 64 - prefix_bytes, ' ');
  header.back() = '\n';
  const uint16_t length = header.size();

  AtomicFile file(path);
  file.write(npy_magic);
  file.write({"\1\0", 2});
  file.write({reinterpret_cast<const char*>(&length), sizeof(length)});
  file.write(header);
  write_elements(file, tensor, dtype);
  file.commit();
}

}  // namespace flashgrad
