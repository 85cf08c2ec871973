// Recognises a model's chat template. No Jinja is run: the whole template must match one whose effect is known, so that
// a look-alike is refused instead of misread. Only its formatting (chat_spelling.h) and its default system message may
// differ.
#include "../util/json.h"
#include "chat.h"
#include "chat_spelling.h"
#include "hash.h"

namespace flashgrad::gpt::detail {
namespace {

using KeptFiles = std::map<std::string, std::string>;

/// Null if there is no such file or field.
nlohmann::json kept_field(const KeptFiles& files, const std::string& file, const char* key) try {
  return files.contains(file) ? parse_json(files.at(file)).value(key, nlohmann::json()) : nlohmann::json();
} catch (const nlohmann::json::exception& error) {
  fail("the model's {} is damaged: {:.200}", file, error.what());
}

struct TemplateSource {
  std::string file;
  std::string text;
};

/// The one that transformers takes for a conversation without tools.
std::optional<TemplateSource> default_template(const Tokenizer& tokenizer) {
  if (tokenizer.bpe_vocabulary() == nullptr) return {};
  const KeptFiles& files = tokenizer.bpe_vocabulary()->files;
  for (const char* file : {"additional_chat_templates/default.jinja", "chat_template.jinja"}) {
    if (files.contains(file)) return {{file, files.at(file).substr(files.at(file).starts_with("\uFEFF") ? 3 : 0)}};
  }
  const std::string file = "tokenizer_config.json";
  const nlohmann::json given = kept_field(files, file, "chat_template");
  nlohmann::json text = given.is_object() ? given.value("default", nlohmann::json()) : given;
  for (const nlohmann::json& named : given) {
    if (named.contains("name") && named["name"] == "default") text = named.value("template", nlohmann::json());
  }
  if (!text.is_string()) return {};
  return {{file, text}};
}

std::string bos_token(const KeptFiles& files) {
  nlohmann::json token = kept_field(files, "special_tokens_map.json", "bos_token");
  if (token.is_null() || !kept_field(files, "tokenizer_config.json", "added_tokens_decoder").is_null())
    token = kept_field(files, "tokenizer_config.json", "bos_token");
  if (token.contains("content")) token = nlohmann::json(token["content"]);
  if (!token.is_string()) throw Error("the chat template starts with bos_token, but tokenizer_config.json names none");
  return token;
}

std::string spelled_header(const ChatMarkers& markers, std::string_view role) {
  return fmt::format("{}{}{}{}", markers.role_start, role, markers.role_end, markers.gap);
}

/// Removes and returns the template's default system message, since models with the same template differ in it.
std::optional<std::string> cut_default_system(std::string& spelled, const ChatMarkers& markers) {
  const std::string header = spelled_header(markers, "system");
  for (size_t at = 0; (at = spelled.find(header, at)) != spelled.npos;) {
    at += header.size();
    const size_t end = std::min({spelled.find(code_start, at), spelled.find("<|", at), spelled.size()});
    if (spelled.compare(end, markers.turn_end.size(), markers.turn_end) != 0) continue;
    std::string text = spelled.substr(at, end - at);
    spelled.erase(at, end - at);
    // Qwen 2.5's has it once more, for a conversation with tools.
    const std::string repeated = "⟦%else⟧" + text + "⟦%endif⟧";
    if (const size_t other = spelled.find(repeated); other < at) spelled.erase(other, repeated.size());
    return text;
  }
  return {};
}

/// The layout, if the template is a plain loop over the messages, with an optional bos_token, default system message
/// and `trim`.
std::optional<ChatLayout> plain_layout(std::string spelled, const ChatMarkers& markers, const KeptFiles& files) {
  ChatLayout layout{.markers = markers, .default_system = cut_default_system(spelled, markers)};
  std::string_view rest = spelled;
  const auto take = [&](std::string_view part) {
    const bool is_next = rest.starts_with(part);
    if (is_next) rest.remove_prefix(part.size());
    return is_next;
  };
  const std::string ending = fmt::format("{}{}", markers.turn_end, markers.after_turn);
  const std::string if_no_system =
      "messages[0].role!='system'⟧" + spelled_header(markers, "system") + ending + "⟦%endif⟧";

  take("⟦%if not add_generation_prompt is defined⟧⟦%set add_generation_prompt=false⟧⟦%endif⟧");
  const bool has_bos = take("⟦bos_token⟧");
  const bool has_system_before_loop = take("⟦%if " + if_no_system);
  if (!take("⟦%for ")) return {};
  const std::string message(rest.substr(0, rest.find(' ')));
  if (!take(message + " in messages⟧")) return {};
  const bool has_system = has_system_before_loop || take("⟦%if loop.first and " + if_no_system);
  if (has_system != layout.default_system.has_value()) return {};
  if (!take(spelled_header(markers, "⟦" + message + ".role⟧") + "⟦" + message + ".content")) return {};
  layout.trims = take("|trim");
  if (rest != "⟧" + ending + "⟦%endfor⟧⟦%if add_generation_prompt⟧" + spelled_header(markers, "assistant") + "⟦%endif⟧")
    return {};
  if (has_bos) layout.first_token = bos_token(files);
  return layout;
}

/// The layout, if the template's canonical form, without its default system message, has the hash of one that Qwen or
/// Meta published. To add one, check it with tests/fixtures/check_chat.py --templates.
std::optional<ChatLayout> published_layout(std::string spelled, const KeptFiles& files, std::string_view date) {
  ChatLayout qwen{.default_system = cut_default_system(spelled, chatml_markers)};
  const auto llama = [&](std::optional<std::string_view> today) {
    ChatLayout layout{.markers = llama3_markers, .first_token = bos_token(files), .trims = true};
    if (!today) return layout;
    layout.default_system = "";
    layout.system_start = fmt::format("Cutting Knowledge Date: December 2023\nToday Date: {}\n\n", *today);
    return layout;
  };
  Hash hash;
  hash.add_bytes(spelled);
  switch (hash.value) {
    case 0xB28F7F45B2DC7233:  // Qwen 2.5
    case 0x73002664E4510051:  // Qwen 2.5, first release
    case 0xC8D22D6F239EC75A:  // Qwen 3 Instruct 2507
      return qwen;
    case 0x3C073EB33BCFCA73:  // Qwen 3
    case 0x004F9D2A857B2A34:  // Qwen 3, first release
    case 0xCB4C44F197F9F54C:  // Qwen 3 Instruct 2507, first release
      return ChatLayout{.thinks = true};
    case 0x9E0CED51603F1CE0:  // Qwen 3 Thinking 2507
      return ChatLayout{.thinks = true, .reply_start = "<think>\n"};
    case 0x760D440213B9366D:  // Llama 3
      return llama({});
    case 0xB67EF7C316133487:  // Llama 3.1, whose date is fixed
      return llama(fixed_chat_date);
    case 0xC7E515254766A2FB:  // Llama 3.2
      return llama(date);
    default:
      return {};
  }
}

/// Names an unknown template for the error, by the first of these markers that it contains.
std::string family_of_template(const std::string& text) {
  const std::pair<const char*, const char*> families[] = {{"<|im_sep|>", "Phi-4's"},
                                                          {"<|im_start|>", "a variant of ChatML"},
                                                          {"<|start_header_id|>", "a variant of Llama 3's"},
                                                          {"<|header_start|>", "Llama 4's"},
                                                          {"<<SYS>>", "Llama 2's"},
                                                          {"[INST]", "Mistral's"},
                                                          {"<start_of_turn>", "Gemma's"},
                                                          {"<｜Assistant｜>", "DeepSeek's"},
                                                          {"<|start_of_role|>", "Granite's"},
                                                          {"<|assistant|>", "of the family of Zephyr and Phi-3"},
                                                          {"### Instruction", "Alpaca's"}};
  for (const auto& [marker, family] : families) {
    if (text.find(marker) != text.npos) return family;
  }
  return "one that starts with " + nlohmann::json(repair_utf8(text.substr(0, 60))).dump();
}

}  // namespace

bool has_chat_template(const Tokenizer& tokenizer) { return default_template(tokenizer).has_value(); }

ChatLayout chat_layout(const Tokenizer& tokenizer, std::string_view date) {
  const std::optional<TemplateSource> source = default_template(tokenizer);
  if (!source) {
    throw Error(
        "the model has no chat template, so nothing says how its conversations are laid out. A chat model, such as "
        "SmolLM2-135M-Instruct, has one in its tokenizer_config.json or chat_template.jinja");
  }
  const KeptFiles& files = tokenizer.bpe_vocabulary()->files;
  if (const std::optional<std::string> spelled = canonical_template(source->text)) {
    for (const ChatMarkers& markers : {chatml_markers, llama3_markers}) {
      if (const auto layout = plain_layout(*spelled, markers, files)) return *layout;
    }
    if (const auto layout = published_layout(*spelled, files, date)) return *layout;
  }
  fail(
      "the chat template in the model's {} is {}, which flashgrad lacks. It runs no templates, and knows plain ChatML "
      "and those of Qwen 2 to 3 and Llama 3 to 3.2",
      source->file, family_of_template(source->text));
}

}  // namespace flashgrad::gpt::detail
