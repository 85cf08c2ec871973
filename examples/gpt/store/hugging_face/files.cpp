#include "files.h"

#include <flashgrad/tensor/atomic_file.h>
#include <fmt/format.h>

#include <fstream>

#include "../../util/json.h"
#include "../../util/strings.h"

namespace flashgrad::gpt::detail {

std::string read_text_file(const std::filesystem::path& file) {
  const std::ifstream stream(file, std::ios::binary);
  if (!stream || is_directory(file)) throw Error(fmt::format("cannot read {}", file.string()));
  std::ostringstream text;
  text << stream.rdbuf();
  return std::move(text).str();
}

void write_text_file(const std::filesystem::path& file, const std::string& content) {
  AtomicFile out(file);
  out.write(content);
  out.commit();
}

Json read_json(const std::filesystem::path& file) {
  const std::string text = read_text_file(file);
  try {
    return explaining(file.string() + " is refused: ", [&] { return parse_json(text); });
  } catch (const Json::exception& error) {
    throw Error(fmt::format("{} is damaged: {:.200}", file.string(), error.what()));
  }
}

Json read_optional_json(const std::filesystem::path& file) { return exists(file) ? read_json(file) : Json::object(); }

void require_fields(const char* file, const Json& actual, const Json& expected) {
  for (const auto& [key, value] : expected.get_ref<const Json::object_t&>()) {
    const auto found = actual.find(key);
    if (found == actual.end() || found->is_null() || *found == value) continue;
    throw Error(fmt::format("in {}, {} is {}, and flashgrad has only {}", file, key,
                            found->is_primitive() ? found->dump() : "set", value.dump()));
  }
}

}  // namespace flashgrad::gpt::detail
