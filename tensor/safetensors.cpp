// A safetensors file is the header's length (8 bytes), a JSON header, and then every tensor's bytes with no gaps.
#include "safetensors.h"

#include <nlohmann/json.hpp>

#include "binary_file.h"

namespace flashgrad {

using namespace detail;

namespace {

using Json = nlohmann::json;

constexpr const char* metadata_key = "__metadata__";
constexpr int64_t length_bytes = 8;
constexpr uint64_t max_header_bytes = 100'000'000;  // the format's own limit

struct StoredType {
  std::string_view name;
  int bytes;
  DType dtype;
};

constexpr StoredType stored_types[] = {{"BOOL", 1, boolean}, {"U8", 1, uint8},    {"U16", 2, uint16},
                                       {"I32", 4, int32},    {"I64", 8, int64},   {"BF16", 2, bfloat16},
                                       {"F32", 4, float32},  {"F64", 8, float64}, {"F16", 2, float16}};

struct Entry {
  std::string name;
  std::string type_name;
  const StoredType* type;  ///< null for one that can only be skipped
  Shape shape;
  int64_t begin;
  int64_t end;
};

Tensor read_tensor(InputFile& file, const Entry& entry, const LoadOptions& options) {
  check(entry.type != nullptr, "tensor \"{}\" has dtype {:.40}, which flashgrad lacks", entry.name, entry.type_name);
  const DType dtype = entry.type->dtype;
  Tensor x = allocate(entry.shape, dtype == float16 && !options.keep_float16 ? float32 : dtype, options.device);
  const bool is_direct = x.device() == Device::cpu && x.dtype() == dtype;
  for (int64_t first = 0; first < x.numel(); first += piece_elements) {
    const Tensor piece = piece_of(x, first);
    const Tensor on_host = is_direct ? piece : allocate(piece.shape(), dtype, Device::cpu);
    file.read_elements(on_host);
    if (!is_direct) copy_values(piece, on_host);
  }
  return x;
}

int64_t count_from(const Json& value, const std::string& name) {
  check(value.is_number_unsigned() && value.get<uint64_t>() <= max_stored_elements,
        "tensor \"{}\" has a size or an offset that is negative, huge or not a whole number", name);
  return value.get<int64_t>();
}

Entry parse_entry(const std::string& name, const Json& fields) {
  const auto& type_name = fields.at("dtype").get_ref<const std::string&>();
  const auto* type = std::find_if(std::begin(stored_types), std::end(stored_types),
                                  [&](const StoredType& known) { return known.name == type_name; });
  if (type == std::end(stored_types)) type = nullptr;
  const Json& sizes = fields.at("shape");
  const Json& offsets = fields.at("data_offsets");
  check(sizes.is_array() && sizes.size() <= Shape::max_rank && offsets.is_array() && offsets.size() == 2,
        "tensor \"{}\" needs two offsets and a shape of at most {} dimensions", name, Shape::max_rank);

  Entry entry{name, type_name, type, {}, count_from(offsets[0], name), count_from(offsets[1], name)};
  for (const Json& size : sizes) entry.shape.push_back(count_from(size, name));
  check(is_storable(entry.shape), "tensor \"{}\" has an impossibly large shape", name);
  const int64_t bytes = type != nullptr ? entry.shape.numel() * type->bytes : std::abs(entry.end - entry.begin);
  check(entry.end - entry.begin == bytes, "tensor \"{}\", {} {}, takes {} bytes, but its offsets are {} and {}", name,
        type_name, entry.shape, bytes, entry.begin, entry.end);
  return entry;
}

/// Leaves `file` at the first tensor's bytes.
Json read_header(InputFile& file) {
  uint64_t length = 0;
  file.read_bytes(&length, length_bytes);
  check(file.peek() == '{' && length <= max_header_bytes, "it is not a safetensors file, or its header is damaged");
  const int64_t end = length_bytes + static_cast<int64_t>(length);
  check(end <= file.total_bytes, "it is cut short or damaged: the header claims {} bytes of {}", length,
        file.total_bytes);

  std::string text(length, '\0');
  file.read_bytes(text.data(), std::ssize(text));
  check_json_limits(text);
  check(text.find('\0') == std::string::npos, "the header is damaged: it does not take the {} bytes that it claims",
        length);
  return Json::parse(text);
}

/// The tensors in the order of their bytes, which they must cover exactly.
std::vector<Entry> parse_entries(const Json& header, int64_t data_bytes) {
  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
    if (name != metadata_key) entries.push_back(parse_entry(name, fields));
  }
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return std::tie(a.begin, a.end) < std::tie(b.begin, b.end); });
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    check(entry.begin == covered, "the offsets are damaged: tensor \"{}\" starts at {}, not at {}", entry.name,
          entry.begin, covered);
    covered = entry.end;
  }
  check(covered == data_bytes, "it is {}: its tensors take {} bytes, and it holds {}",
        covered > data_bytes ? "cut short" : "damaged", covered, data_bytes);
  return entries;
}

Safetensors read_file(const std::filesystem::path& path, const LoadOptions& options) {
  InputFile file(path);
  const Json header = read_header(file);
  const int64_t data_start = file.tellg();
  Safetensors content;
  if (const auto found = header.find(metadata_key); found != header.end() && !found->is_null()) {
    found->get_to(content.metadata);
  }
  for (const Entry& entry : parse_entries(header, file.total_bytes - data_start)) {
    if (options.metadata_only || !entry.name.starts_with(options.prefix)) continue;
    if (options.wanted && !options.wanted(entry.name)) continue;
    file.seekg(data_start + entry.begin);
    content.tensors[entry.name] = read_tensor(file, entry, options);
  }
  return content;
}

}  // namespace

void save_safetensors(const std::filesystem::path& path, const Safetensors& content) {
  Json header = Json::object();
  if (!content.metadata.empty()) header[metadata_key] = content.metadata;
  for (const auto& [name, x] : content.tensors) {
    check(x.defined(), "cannot write {}: tensor \"{}\" is undefined", path.string(), name);
    check(name != metadata_key, "cannot write {}: no tensor may be called {}", path.string(), name);
  }

  // Wider elements go first, so that each tensor is aligned for readers that map the file.
  std::vector<Tensor> in_order;
  int64_t offset = 0;
  for (const int bytes : {8, 4, 2, 1}) {
    for (const auto& [name, x] : content.tensors) {
      if (element_size(x.dtype()) != bytes) continue;
      const auto* type = std::find_if(std::begin(stored_types), std::end(stored_types),
                                      [dtype = x.dtype()](const StoredType& known) { return known.dtype == dtype; });
      const int64_t end = offset + x.numel() * bytes;
      header[name] = {{"dtype", type->name},
                      {"shape", std::vector<int64_t>(x.shape().begin(), x.shape().end())},
                      {"data_offsets", {offset, end}}};
      in_order.push_back(x);
      offset = end;
    }
  }

  std::string text;
  try {
    text = header.dump();
  } catch (const Json::exception& error) {
    fail("cannot write {}: names and metadata must be UTF-8: {}", path.string(), error.what());
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  check(length <= max_header_bytes, "cannot write {}: names and metadata take {} bytes, and the format allows {}",
        path.string(), length, max_header_bytes);

  AtomicFile file(path);
  file.write({reinterpret_cast<const char*>(&length), length_bytes});
  file.write(text);
  for (const Tensor& x : in_order) write_elements(file, x, x.dtype());
  file.commit();
}

Safetensors load_safetensors(const std::filesystem::path& path, const LoadOptions& options) {
  try {
    return read_file(path, options);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("cannot load {}: {}", path.string(), error.what());
  } catch (const Json::exception& error) {
    // The parser quotes what it last read, which may be megabytes.
    fail("cannot load {}: the header is damaged: {:.200}", path.string(), error.what());
  } catch (const std::ios_base::failure& error) {
    fail("cannot load {}: {}", path.string(), error.code().message());
  }
}

}  // namespace flashgrad
