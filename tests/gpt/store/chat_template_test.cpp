// Chat templates as a model's folder holds them, against transformers' ids. tests/fixtures/check_chat.py runs the first
// test on a real model and on published templates.
#include <flashgrad/gpt/data/chat.h>

#include <nlohmann/json.hpp>

#include "small_models.h"

namespace flashgrad::test {
namespace {

using gpt::detail::ChatTemplate;

class ChatFiles : public testing::Test {
 protected:
  gpt::Tokenizer with_files(const std::map<std::string, std::string>& files) const {
    gpt::BpeVocabulary changed = bpe;
    changed.files.erase("chat_template.jinja");
    for (const auto& [name, content] : files) changed.files[name] = content;
    return gpt::Tokenizer(changed);
  }
  testing::AssertionResult is_refused(const std::string& text, const std::string& reason) const {
    return throws([&] { ChatTemplate(with_files({{"chat_template.jinja", text}})); }, {reason});
  }

  gpt::BpeVocabulary bpe = *gpt::load_model(fixture("chat/model")).tokenizer.bpe_vocabulary();
  std::string own = bpe.files["chat_template.jinja"];
};

TEST_F(ChatFiles, TemplatesGiveTheIdsOfTransformers) {
  const char* other_model = std::getenv("FLASHGRAD_MODEL");
  const char* other_cases = std::getenv("FLASHGRAD_MODEL_REFERENCE");
  if (other_model != nullptr) bpe = *gpt::load_model(other_model).tokenizer.bpe_vocabulary();
  const auto cases =
      nlohmann::json::parse(read_file(other_cases != nullptr ? other_cases : fixture("chat/cases.json")));
  ASSERT_FALSE(cases.at("templates").empty());
  for (const nlohmann::json& each : cases.at("templates")) {
    const ChatTemplate chat(with_files({{"chat_template.jinja", each.at("text")}}));
    std::vector<std::vector<int64_t>> ids;
    for (const nlohmann::json& line : cases.at("conversations")) {
      for (const bool asks : {false, true})
        ids.push_back(chat.encode(gpt::detail::read_messages(line.get<std::string>()), asks).ids);
    }
    EXPECT_EQ(ids, each.at("ids").get<decltype(ids)>()) << each.at("name");
  }
}

TEST_F(ChatFiles, TheTemplateIsFoundWhereTransformersLooks) {
  const auto system_of = [&](const std::map<std::string, std::string>& files) {
    return gpt::detail::chat_layout(with_files(files)).default_system;
  };
  const auto options = [](const nlohmann::json& value) { return nlohmann::json{{"chat_template", value}}.dump(); };
  const std::string other = replaced(own, "{nice}", "kind");
  const nlohmann::json list = {{{"name", "default"}, {"template", other}}, {{"name", "tool_use"}, {"template", own}}};
  EXPECT_EQ(system_of({{"tokenizer_config.json", options(other)}}), "Be kind.");
  EXPECT_EQ(system_of({{"tokenizer_config.json", options(list)}}), "Be kind.");
  EXPECT_EQ(system_of({{"tokenizer_config.json", options(other)}, {"chat_template.jinja", own}}), "Be {nice}.");
  EXPECT_EQ(system_of({{"chat_template.jinja", "\uFEFF" + other}}), "Be kind.");
  EXPECT_TRUE(throws([&] { system_of({{"additional_chat_templates/rag.jinja", own}}); }, {"no chat template"}));
  EXPECT_TRUE(throws([&] { ChatTemplate(tokenizer_of("abc")); }, {"no chat template"}));
}

TEST_F(ChatFiles, ATemplateThatMayRenderOtherwiseIsRefusedByName) {
  const std::pair<const char*, const char*> edits[] = {{"turn.content", "turn.content | upper"},
                                                       {"in messages", "in messages[-2:]"},
                                                       {"!=", "=="},
                                                       {"{%- if messages[0].role != \"system\" -%}", "{%- if true -%}"},
                                                       {"{nice}.", "\" ~ today ~ \""},
                                                       {"assistant\\n", "assistant\\n<think>\\n"},
                                                       {"{%- endfor -%}", "{%- endfor -%}{{ eos_token }}"},
                                                       {"{%- endfor -%}", "{% endfor %}  \n"},
                                                       {"-%}\n  {{ \"<|im_start|>\" ~", "%}\n  {{ \"<|im_start|>\" ~"},
                                                       {"{nice}", "\\u00e9"},
                                                       {"turn.role ~ ", "\"⟦turn.role⟧\" ~ "}};
  for (const auto& [from, to] : edits) EXPECT_TRUE(is_refused(replaced(own, from, to), "a variant of ChatML")) << to;
  for (size_t size = 0; size + 1 < own.size(); size += 7)
    EXPECT_TRUE(is_refused(own.substr(0, size), "which flashgrad lacks")) << size;
  EXPECT_TRUE(is_refused("{{ '[INST] ' + messages[0].content }}", "chat_template.jinja is Mistral's"));
  EXPECT_TRUE(is_refused("Q: {{ messages[0].content }}", "starts with \"Q: {{"));
  std::erase(bpe.added, "<|im_end|>");
  EXPECT_TRUE(is_refused(own, "needs the token <|im_end|>"));
}

}  // namespace
}  // namespace flashgrad::test
