// A conversation as data sets store it.
#include "../util/json.h"
#include "chat.h"

namespace flashgrad::gpt::detail {
namespace {

nlohmann::json conversation_object(std::string_view line) {
  nlohmann::json json;
  try {
    json = parse_json(line);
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
  std::string names;
  for (const auto& [name, value] : object.items())
    names += fmt::format("{}\"{}\"", names.empty() ? "; it has " : ", ", name);
  fail("lacks the field \"{}\"{}", field, repair_utf8(names.substr(0, 200)));
}

std::string chat_string(const nlohmann::json& object, const char* field) {
  const nlohmann::json& value = chat_field(object, field);
  if (!value.is_string()) fail("has a JSON {} in \"{}\", not a string", value.type_name(), field);
  return value;
}

/// Exports of tables give every message every field, and fill the unused ones with null or an empty list.
bool has_value_in(const nlohmann::json& object, const char* field) {
  const auto found = object.find(field);
  return found != object.end() && !found->empty() && *found != "";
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
  for (const char* field : {"tool_calls", "function_call"}) {
    if (has_value_in(json, field)) fail("has \"{}\", and flashgrad has no layout for tools", field);
  }
  message.content = text_of_content(chat_field(json, "content"));
  if (json.contains("reasoning_content") && json["reasoning_content"].is_string())
    message.reasoning = json["reasoning_content"].get<std::string>();
  if (has_value_in(json, "weight") && message.role == "assistant") {
    if (json["weight"] != 0 && json["weight"] != 1) throw Error("has a \"weight\" that is neither 0 nor 1");
    message.is_context = json["weight"] == 0;
  }
  return message;
}

}  // namespace

std::vector<Message> read_messages(std::string_view json_line) {
  const nlohmann::json line = conversation_object(json_line);
  const nlohmann::json& list = chat_field(line, "messages");
  if (!list.is_array()) fail("has a JSON {} in \"messages\", not an array", list.type_name());
  for (const char* field : {"tools", "functions"}) {
    if (has_value_in(line, field)) fail("has \"{}\", and flashgrad has no layout for tools", field);
  }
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
