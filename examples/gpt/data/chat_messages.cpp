// A conversation as data sets store it.
#include "chat.h"
#include "json_lines.h"

namespace flashgrad::gpt::detail {
namespace {

/// Data exported from a dataframe gives every message every field, and fills the unused ones with null, NaN or an empty
/// value, sometimes as a string. Those are allowed.
void refuse_tools(const nlohmann::json& object, std::initializer_list<const char*> fields) {
  for (const char* field : fields) {
    const nlohmann::json value = object.value(field, nlohmann::json());
    if (value.empty() || value.is_number() || value.dump() == R"("")" || value == "[]") continue;
    fail("has \"{}\", and flashgrad has no layout for tools", field);
  }
}

/// A string, or OpenAI's list of parts, whose texts are joined.
std::string text_of_message(const nlohmann::json& message) {
  const nlohmann::json& content = json_field(message, "content");
  if (!content.is_array()) return json_string(message, "content");
  std::string text;
  for (const nlohmann::json& part : content) {
    if (!part.is_object()) fail("has a JSON {} among the parts of its \"content\", not an object", part.type_name());
    if (const nlohmann::json type = part.value("type", nlohmann::json("text")); type != "text")
      fail("has a part of the type {:.40}, and flashgrad has only text", type.dump(-1, ' ', true));
    text += json_string(part, "text");
  }
  return text;
}

Message message_from(const nlohmann::json& json) {
  if (!json.is_object()) fail("is a JSON {}, not an object", json.type_name());
  Message message;
  message.role = json_string(json, "role");
  if (message.role != "system" && message.role != "user" && message.role != "assistant")
    fail("has the role {:.40}, not \"system\", \"user\" or \"assistant\"", json["role"].dump(-1, ' ', true));
  refuse_tools(json, {"tool_calls", "function_call"});
  message.content = text_of_message(json);
  if (json.contains("reasoning_content") && json["reasoning_content"].is_string())
    message.reasoning = json["reasoning_content"].get<std::string>();
  if (const nlohmann::json weight = json.value("weight", nlohmann::json());
      !weight.is_null() && message.role == "assistant") {
    // A NaN has become 0.0 by now.
    message.is_context = weight.is_number_integer() && weight == 0;
    if (!message.is_context && weight != 1) throw Error("has a \"weight\" that is not written as 0 or 1");
  }
  return message;
}

}  // namespace

std::vector<Message> read_messages(std::string_view json_line) {
  const nlohmann::json line = json_object(std::string(json_line));
  const nlohmann::json& list = json_field(line, "messages");
  if (!list.is_array()) fail("has a JSON {} in \"messages\", not an array", list.type_name());
  refuse_tools(line, {"tools", "functions"});
  std::vector<Message> messages;
  for (const nlohmann::json& json : list) {
    const std::string place = fmt::format("is refused: its message {} ", messages.size() + 1);
    messages.push_back(explaining(place, [&] { return message_from(json); }));
  }
  if (std::ranges::none_of(messages, &Message::is_learned)) throw Error("has no turn of the assistant to learn");
  return messages;
}

}  // namespace flashgrad::gpt::detail
