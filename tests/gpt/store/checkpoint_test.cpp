#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/store/private_file.h>

#include "small_runs.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

TEST(Checkpoints, RememberAVariantAndWhatItLearned) {
  Workshop shop;
  shop.train("run", {{"attention", "relative:4"}});
  const gpt::LoadedModel loaded = gpt::load_model(shop.scratch / "run");
  EXPECT_EQ(loaded.model.config().attention, "relative:4");
  EXPECT_TRUE(all(loaded.model.weights().at("blocks.0.attention.bias") != 0).item<bool>());
}

TEST(Checkpoints, StoreATiedEmbeddingOnce) {
  Workshop shop;
  shop.train("run", {{"preset", "tiny"}});
  int64_t stored = 0;
  for (const auto& [name, tensor] : load_safetensors(shop.last("run"), {.prefix = "model."}).tensors)
    stored += tensor.numel();
  const gpt::ModelConfig& m = shop.outline.settings.model;
  EXPECT_EQ(stored, (m.vocabulary + m.context + 12 * m.width + 3) * m.width);
}

TEST(Checkpoints, AreRefusedByNameWhenDamaged) {
  Workshop shop;
  shop.train("run", {}, {.stop_after = 2});
  const fs::path file = shop.last("run");
  const std::string whole = read_file(file);
  const Safetensors content = load_safetensors(file);
  const auto expect_refused = [&](const std::string& reason) {
    reset_peak_memory(cpu);
    EXPECT_TRUE(throws([&] { gpt::load_model(file); }, {file.string(), reason}));
    EXPECT_TRUE(throws([&] { shop.resume("run"); }, {file.string(), reason}));
    EXPECT_LT(memory_stats(cpu).peak_bytes, 1 << 20);
  };
  for (const std::string& bytes :
       {whole.substr(0, whole.size() - 1), whole.substr(0, 100), std::string(8, '\x7F') + whole.substr(8)}) {
    write_file(file, bytes);
    expect_refused("");
  }

  const auto with = [&](const std::string& key, const std::string& value) {
    Safetensors changed = content;
    changed.metadata[key] = value;
    gpt::detail::seal_metadata(changed.metadata);
    save_safetensors(file, changed);
  };
  with("format_version", "4");
  expect_refused("format 4");
  with("model_crc32", "00000000");
  expect_refused("checksum");
  with("format", "pt");
  expect_refused("did not write it");
  with("step", "-1");
  expect_refused("step");
  with("settings", "{");
  expect_refused("settings");
  gpt::Settings larger = shop.outline.settings;
  larger.model.layers = 4000;
  with("settings", gpt::to_json(larger));
  expect_refused("weights");
}

// The fixture is never made again: it stands for the files that users have. It is step 5 of 10 on prose(2000), and the
// losses are those of the run that wrote it.
TEST(Checkpoints, OfFormat1StillResume) {
  Workshop shop;
  fs::create_directory(shop.scratch / "run");
  fs::copy_file(fixture("format1.safetensors"), shop.last("run"));
  const gpt::LoadedModel loaded = gpt::load_model(shop.last("run"));
  EXPECT_EQ(loaded.tokenizer.encode("\n .a"), (std::vector<int64_t>{0, 1, 2, 3}));
  const Tensor val = slice(loaded.tokenizer.encode(gpt::Text::read({shop.text()})), 0, 1800);
  EXPECT_NEAR(gpt::evaluate(loaded.model, val).loss, 2.661835, 1e-5);
  EXPECT_NEAR(shop.resume("run", {}, {shop.text()}).last.val_loss.value_or(0), 2.599028, 1e-4);
}

TEST(Checkpoints, NameTheirModelAndNoticeAnyChangedTensor) {
  Workshop shop;
  shop.train("run", {}, {.stop_after = 2});
  const fs::path file = shop.last("run");
  const Safetensors content = load_safetensors(file);
  EXPECT_EQ(content.metadata.at("format_version"), "3");
  EXPECT_EQ(content.metadata.at("model"), "modern");
  EXPECT_EQ(content.metadata.at("parameters"), std::to_string(shop.outline.parameters));
  for (const auto& [name, tensor] : content.tensors) {
    Safetensors changed = content;
    changed.tensors[name] = clone(tensor);
    add_(select(flatten(changed.tensors[name]), 0, -1), 1);
    save_safetensors(file, changed);
    EXPECT_TRUE(throws([&] { shop.resume("run"); }, {file.string(), "damaged", "checksum"})) << name;
  }
}

TEST(Checkpoints, NoticeAnyFlippedBitInTheirMetadata) {
  Workshop shop;
  shop.train("run", {}, {.stop_after = 2});
  const std::string whole = read_file(shop.last("run"));
  const size_t heads = whole.find(R"(\"heads)") + 2;
  const size_t version = whole.find(R"("format_version":")") + 18;
  std::vector<std::pair<size_t, int>> flips = {{heads, 0}, {version, 0}, {version, 1}};
  const size_t begin = whole.find("__metadata__");
  const size_t end = whole.find(R"("},")", whole.find(R"("vocabulary":)"));
  std::mt19937 random(1);
  while (flips.size() < 200) flips.emplace_back(begin + random() % (end - begin), random() % 8);
  for (const auto& [place, bit] : flips) {
    std::string bytes = whole;
    bytes[place] = static_cast<char>(bytes[place] ^ (1 << bit));
    write_file(shop.last("run"), bytes);
    EXPECT_TRUE(throws([&] { gpt::load_model(shop.last("run")); }, {"last.safetensors"})) << place << " " << bit;
  }
}

// From Python: zlib.crc32(b"a\0x\0b\0\0")
TEST(Checkpoints, HaveTheDocumentedChecksumOfTheirMetadata) {
  std::map<std::string, std::string> metadata = {{"b", ""}, {"a", "x"}};
  gpt::detail::seal_metadata(metadata);
  EXPECT_EQ(metadata.at("metadata_crc32"), "325c2c6f");
}

// From Python: zlib.crc32(b"a" + struct.pack("<2f", 1, 2) + b"b" + struct.pack("<q", 3))
TEST(Checkpoints, HaveTheDocumentedChecksum) {
  EXPECT_EQ(gpt::detail::checksum({{"b", tensor({3})}, {"a", tensor({1.0, 2.0})}, {"", zeros({0})}}), "bee71864");
}

TEST(Checkpoints, KeepAFileNameThatIsNotUtf8) {
  Workshop shop;
  fs::rename(shop.text(), shop.scratch / "caf\xE9.txt");
  shop.train("run", {}, {.data = {shop.scratch / "caf\xE9.txt"}, .stop_after = 2});
  EXPECT_EQ(shop.resume("run").last.step, 10);
}

}  // namespace
}  // namespace flashgrad::test
