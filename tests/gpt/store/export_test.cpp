// What `export` leaves in a folder.
#include <flashgrad/gpt/checkpoint.h>
#include <flashgrad/gpt/store/hugging_face/internal.h>

#include <nlohmann/json.hpp>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

class ExportCommand : public Program {
 protected:
  ExportCommand() { write_file(scratch / "text.txt", "anna\nbella\nthe model reads\n"); }

  void bring(const std::string& name, const std::string& folder) const { fs::copy(fixture(name), scratch / folder); }
  json read_json(const std::string& file) const { return json::parse(read_file(scratch / file)); }
  void add_fields(const std::string& file, const json& fields) const {
    json all = read_json(file);
    all.update(fields);
    write_file(scratch / file, all.dump());
  }
  /// Each file's content by its path, and each inner folder's name.
  std::map<std::string, std::string> contents(const std::string& folder) const {
    std::map<std::string, std::string> files;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(scratch / folder))
      files[entry.path().lexically_relative(scratch / folder)] = entry.is_directory() ? "" : read_file(entry.path());
    return files;
  }

  /// Exports the run to "exported", which must then score and answer as the run does.
  void expect_the_same_model_of_items(const std::string& run, const std::string& rule) const {
    succeed(gpt("export " + run + " --to exported"));
    const gpt::LoadedModel exported = gpt::load_model(scratch / "exported");
    EXPECT_TRUE(exported.tokenizer.is_for_items());
    EXPECT_EQ(exported.settings.items, rule);
    EXPECT_EQ(exported.tokenizer.start_of_text(), gpt::load_model(scratch / run).tokenizer.start_of_text());

    const auto loss = [&](const std::string& model) {
      return json::parse(succeed(gpt("eval " + model + " --data text.txt --json --device cpu")));
    };
    const json ours = loss(run);
    const json theirs = loss("exported");
    EXPECT_EQ(theirs["tokens"], ours["tokens"]);
    EXPECT_NEAR(theirs["loss"], ours["loss"], 1e-5);
    const std::string ask = " --prompt the --temperature 0 --tokens 6 --samples 1 --device cpu";
    EXPECT_EQ(succeed(gpt("sample exported" + ask)), succeed(gpt("sample " + run + ask)));
  }
};

TEST_F(ExportCommand, LeavesNothingOfTheOldModelAndAllElse) {
  bring("llama/smol", "new");
  bring("llama/llama3", "old");
  fs::create_directories(scratch / "old/additional_chat_templates");
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin", "tokenizer.model",
                           "merges.txt", "additional_chat_templates/tools.jinja", "README.md"})
    write_file(scratch / "old" / name, "old");
  fs::permissions(scratch / "old/tokenizer.json", fs::perms::owner_read | fs::perms::owner_write);

  succeed(gpt("export new --to fresh"));
  succeed(gpt("export new --to old --overwrite"));
  auto expected = contents("fresh");
  expected["README.md"] = "old";
  EXPECT_TRUE(contents("old") == expected);
  EXPECT_EQ(fs::status(scratch / "old/tokenizer.json").permissions(), fs::perms::owner_read | fs::perms::owner_write);

  write_file(scratch / "old/model-backup.safetensors", "");
  EXPECT_TRUE(mentions(run("export new --to old --overwrite").err, {"model-backup.safetensors", "move"}));
  fs::create_directory(scratch / "shards");
  write_file(scratch / "shards/model-00001-of-00002.safetensors", "");
  EXPECT_TRUE(mentions(run("export new --to shards").err, {"model-00001-of-00002", "--overwrite"}));
}

TEST_F(ExportCommand, KeepsTheOldModelIfAWriteFails) {
  bring("llama/smol", "new");
  bring("llama/llama3", "old");
  // The weights fit under the limit, and this file does not.
  write_file(scratch / "new/chat_template.jinja", std::string(300'000, 'x'));
  const auto before = contents("old");
  const Outcome outcome = shell("trap '' XFSZ; ulimit -f 200; " + gpt("export new --to old --overwrite"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"chat_template.jinja"}));
  EXPECT_TRUE(contents("old") == before);
}

TEST_F(ExportCommand, HasTheNewModelWholeIfItStopsWhileTheFilesChangePlaces) {
  bring("llama/llama3", "old");
  // A file cannot take this folder's place, so the weights have moved and the tokenizer has not.
  fs::create_directories(scratch / "old/notes/inner");
  const auto write = [&](const fs::path& folder) {
    fs::copy(fixture("llama/smol"), folder);
    write_file(folder / "notes", "");
    EXPECT_TRUE(mentions(run("export old --to old --overwrite").err, {"another process"}));
  };
  EXPECT_TRUE(throws([&] { gpt::detail::replace_model(scratch / "old", true, write); }, {"cannot write"}));
  EXPECT_FALSE(exists(scratch / "old/config.json")) << "transformers could read a mixture";

  fs::remove_all(scratch / "old/notes");
  succeed(gpt("export old --to old --overwrite"));
  bring("llama/smol", "new");
  succeed(gpt("export new --to fresh"));
  fs::remove(scratch / "old/notes");
  EXPECT_TRUE(contents("old") == contents("fresh"));
}

TEST_F(ExportCommand, RefusesTheNameOfAFileInAnotherFormat) {
  bring("llama/smol", "base");
  for (const std::string name : {"x.gguf", "x.ONNX", "model.safetensors"}) {
    const Outcome outcome = run("export base --to " + name);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(mentions(outcome.err, {name, "writes a folder"}));
    EXPECT_FALSE(exists(scratch / name));
  }
  succeed(gpt("export base --to tuned-v1.5"));
}

TEST_F(ExportCommand, GivesAStoredRunOfItemsTheStartThatItWasTrainedWith) {
  bring("format2/lora-items", "run");
  expect_the_same_model_of_items("run", "lines");
  const json processor = read_json("exported/tokenizer.json")["post_processor"];
  EXPECT_EQ(processor["single"][0]["SpecialToken"]["id"], "</s>");
  EXPECT_EQ(read_file(scratch / "exported/tokenizer_config.json"),
            read_file(fixture("llama/smol/tokenizer_config.json")));
}

TEST_F(ExportCommand, GivesATunedModelOfItemsItsOwnTokenizerAndItsRule) {
  bring("llama/smol", "base");
  write_file(scratch / "text.txt", "an\nbo\n\nci\n\nda el\n\nfu\nki\n\nra\n\nthe\n\nmodel\n\nreads\n\na\n\ntext\n");
  succeed(
      gpt("train --init-from base --lora 2 --data text.txt --items paragraphs --steps 2 --dtype float32 --device cpu "
          "--out run"));
  expect_the_same_model_of_items("run", "paragraphs");
  for (const std::string file : {"/tokenizer.json", "/tokenizer_config.json", "/generation_config.json"})
    EXPECT_EQ(read_file(scratch / ("exported" + file)), read_file(scratch / ("base" + file))) << file;
}

TEST_F(ExportCommand, ReadsTheFirstExportsOfItems) {
  gpt::export_hugging_face(random_model(small_config(3)), tokenizer_of("ab").for_items(), scratch / "first");
  add_fields("first/config.json", {{"flashgrad_items", nullptr}});
  add_fields("first/tokenizer_config.json", {{"flashgrad_items", true}});
  const gpt::LoadedModel loaded = gpt::load_model(scratch / "first");
  EXPECT_EQ(loaded.settings.items, "lines");
  EXPECT_EQ(loaded.tokenizer.start_of_text(), 2);
}

TEST_F(ExportCommand, PassesOnNoPathOfTheSource) {
  const json paths = {{"name_or_path", "/home/ada/base"}, {"tokenizer_file", "/home/ada/base/tokenizer.json"}};
  bring("llama/smol", "base");
  add_fields("base/config.json", {{"_name_or_path", "/home/ada/base"}});
  add_fields("base/generation_config.json", {{"_name_or_path", "/home/ada/base"}});
  add_fields("base/tokenizer_config.json", paths);
  const gpt::LoadedModel loaded = gpt::load_model(scratch / "base");
  gpt::save_checkpoint(scratch / "stored", {loaded.settings, loaded.tokenizer}, loaded.model);
  EXPECT_FALSE(contains(read_file(scratch / "stored"), "/home/ada"));

  // Older checkpoints hold the files as they were.
  json vocabulary = json::parse(loaded.tokenizer.serialize());
  vocabulary["files"]["tokenizer_config.json"] = read_file(scratch / "base/tokenizer_config.json");
  gpt::export_hugging_face(loaded.model, gpt::Tokenizer::deserialize(vocabulary.dump()), scratch / "exported");
  for (const auto& [name, content] : contents("exported")) EXPECT_FALSE(contains(content, "/home/ada")) << name;
  EXPECT_EQ(read_json("exported/tokenizer_config.json"),
            json::parse(read_file(fixture("llama/smol/tokenizer_config.json"))));
}

TEST_F(ExportCommand, KeepsAdditionalChatTemplatesAndWritesNowhereElse) {
  bring("llama/smol", "base");
  fs::create_directory(scratch / "base/additional_chat_templates");
  write_file(scratch / "base/additional_chat_templates/tools.jinja", "{{ tools }}");
  const gpt::LoadedModel loaded = gpt::load_model(scratch / "base");
  gpt::BpeVocabulary bpe = *gpt::Tokenizer::deserialize(loaded.tokenizer.serialize()).bpe_vocabulary();
  bpe.files["additional_chat_templates/../../../../outside.jinja"] = "";
  gpt::export_hugging_face(loaded.model, gpt::Tokenizer(bpe), scratch / "exported");
  EXPECT_EQ(read_file(scratch / "exported/additional_chat_templates/tools.jinja"), "{{ tools }}");
  EXPECT_FALSE(exists(scratch / "outside.jinja"));
}

TEST_F(ExportCommand, WritesWhatOtherProgramsNeedOfAModelOfCharacters) {
  gpt::export_hugging_face(random_model(small_config(3)), tokenizer_of("abc"), scratch / "exported");
  EXPECT_EQ(read_json("exported/config.json")["n_ctx"], 8);
  // With this, transformers raises at a character that the model lacks.
  const json model = read_json("exported/tokenizer.json")["model"];
  EXPECT_FALSE(model["vocab"].contains(model.at("unk_token").get<std::string>()));
}

}  // namespace
}  // namespace flashgrad::test
