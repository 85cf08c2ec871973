// A conversation as data sets store it.
#include "../util/json.h"
#include "chat.h"
#include "json_lines.h"

namespace flashgrad::gpt::detail {
namespace {

nlohmann::json conversation_object(std::string_view line) {
  nlohmann::json json;
  try {
    json = parse_json(as_strict_json(std::string(line)));
  } catch (const nlohmann::json::parse_error& error) {
    fail("is not JSON, from its byte {} on. Each line must be one whole object", error.byte);
  } catch (const std::exception& error) {
    fail("is refused: {:.200}", error.what());
  }
  if (!json.is_object()) fail("is a JSON {}, not an object", json.type_name());
  return json;
}

const nlohmann::json& chat_field(const nlohmann::json& object, const char* field) {
  if (object.contains(field)) return object[field];
  std::vector<std::string> names;
  for (const auto& [name, value] : object.items()) names.push_back(name);
  fail("lacks the field \"{}\"{}{}", field, names.empty() ? "" : "; it has ", quoted_names(names));
}

std::string chat_string(const nlohmann::json& object, const char* field) {
  const nlohmann::json& value = chat_field(object, field);
  if (!value.is_string()) fail("has a JSON {} in \"{}\", not a string", value.type_name(), field);
  return value;
}

/// Exports of tables give every message every field, and fill the unused ones with null, NaN or nothing.
void refuse_tools(const nlohmann::json& object, std::initializer_list<const char*> fields) {
  for (const char* field : fields) {
    const nlohmann::json value = object.value(field, nlohmann::json());
    if (value.empty() || value.is_number() || value.dump() == R"("")") continue;
    fail("has \"{}\", and flashgrad has no layout for tools", field);
  }
}

/// A string, or OpenAI's list of parts, whose texts are joined.
std::string text_of_content(const nlohmann::json& content) {
  if (content.is_string()) return content;
  if (!content.is_array())
    fail("has a JSON {}{} in \"content\", not a string", content.type_name(), content.is_number() ? " or NaN" : "");
  std::string text;
  for (const nlohmann::json& part : content) {
    if (!part.is_object()) fail("has a JSON {} among the parts of its \"content\", not an object", part.type_name());
    if (const nlohmann::json type = part.value("type", nlohmann::json("text")); type != "text")
      fail("has a part of the type {:.40}, and flashgrad has only text", type.dump(-1, ' ', true));
    text += chat_string(part, "text");
  }
  return text;
}

Message message_from(const nlohmann::json& json) {
  if (!json.is_object()) fail("is a JSON {}, not an object", json.type_name());
  Message message;
  message.role = chat_string(json, "role");
  if (message.role != "system" && message.role != "user" && message.role != "assistant")
    fail("has the role {:.40}, not \"system\", \"user\" or \"assistant\"", json["role"].dump(-1, ' ', true));
  refuse_tools(json, {"tool_calls", "function_call"});
  message.content = text_of_content(chat_field(json, "content"));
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
  const nlohmann::json line = conversation_object(json_line);
  const nlohmann::json& list = chat_field(line, "messages");
  if (!list.is_array()) fail("has a JSON {} in \"messages\", not an array", list.type_name());
  refuse_tools(line, {"tools", "functions"});
  std::vector<Message> messages;
  for (const nlohmann::json& json : list) {
    const std::string place = fmt::format("is refused: its message {} ", messages.size() + 1);
    messages.push_back(explaining(place, [&] { return message_from(json); }));
  }
  if (std::ranges::none_of(messages, [](const Message& each) { return each.role == "assistant" && !each.is_context; }))
    throw Error("has no turn of the assistant to learn");
  return messages;
}

}  // namespace flashgrad::gpt::detail
