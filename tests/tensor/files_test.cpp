// Safetensors files and atomic replacement.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>

#include "safetensors_bytes.h"
#include "testing.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

int64_t count_entries(const fs::path& folder) { return std::distance(fs::directory_iterator(folder), {}); }

FG_DEVICE_SUITE(SafetensorsOnDevice);

TEST_P(SafetensorsOnDevice, KeepsEveryDtypeAndLayout) {
  const ScratchFolder folder;
  Safetensors saved{.metadata = {{"note", "\"é\"\n"}}};
  for (const DType dtype : {boolean, uint8, uint16, int32, int64, bfloat16, float32, float64}) {
    saved.tensors[name(dtype)] = to(to(arange(3), dtype), device());
  }
  saved.tensors["transposed"] = transpose(randn({2, 3}, on()));
  saved.tensors["offset"] = slice(randn({5}, on()), 0, 2);
  saved.tensors["scalar"] = full({}, 2.5, on());
  saved.tensors["empty"] = zeros({0, 3}, on());
  save_safetensors(folder / "a", saved);

  const Safetensors loaded = load_safetensors(folder / "a", {.device = device()});
  EXPECT_EQ(loaded.metadata, saved.metadata);
  ASSERT_EQ(loaded.tensors.size(), saved.tensors.size());
  for (const auto& [name, x] : saved.tensors) {
    EXPECT_TRUE(same(loaded.tensors.at(name), x)) << name;
    EXPECT_EQ(loaded.tensors.at(name).dtype(), x.dtype()) << name;
    EXPECT_EQ(loaded.tensors.at(name).device(), device()) << name;
  }
}

TEST(Safetensors, WritesTheFormatsOwnLayout) {
  const ScratchFolder folder;
  save_safetensors(folder / "a", {{{"a", tensor(std::vector<uint8_t>{7})}, {"b", tensor({1.0})}}});
  const std::string header = R"({"a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                             R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[1]}}      )";
  EXPECT_EQ(read_file(folder / "a"), framed(header, "\0\0\x80\x3F\x07"s));
}

TEST(Safetensors, LoadsALargeTensorWithNoSecondCopy) {
  const ScratchFolder folder;
  const Tensor x = to(arange(2'500'000), int32);
  save_safetensors(folder / "a", {{{"model.x", x}, {"other", x}}});
  reset_peak_memory(cpu);
  const int64_t before = memory_stats(cpu).used_bytes;
  EXPECT_TRUE(load_safetensors(folder / "a", {.metadata_only = true}).tensors.empty());
  const StateDict loaded = load_safetensors(folder / "a", {.prefix = "model."}).tensors;
  EXPECT_LT(memory_stats(cpu).peak_bytes - before, 5 * x.numel());
  ASSERT_EQ(loaded.size(), 1);
  EXPECT_TRUE(all(loaded.at("model.x") == x).item<bool>());
}

TEST(Safetensors, WidensFloat16UnlessAskedToKeepIt) {
  const ScratchFolder folder;
  write_file(folder / "a",
             framed(one_tensor("F16", "[6]", "[0,12]"), "\x00\x3C\x00\xC1\x01\x00\xFF\x7B\x00\xFC\x00\x7E"s));
  const Tensor expected = tensor({1.0F, -2.5F, 0x1p-24F, 65504.0F, -INFINITY, NAN});
  const Safetensors kept = load_safetensors(folder / "a", {.keep_float16 = true});
  EXPECT_EQ(kept.tensors.at("x").dtype(), float16);
  save_safetensors(folder / "b", kept);
  EXPECT_NE(read_file(folder / "b").find("\"F16\""), std::string::npos);
  for (const char* file : {"a", "b"}) {
    const Tensor widened = load_safetensors(folder / file).tensors.at("x");
    EXPECT_EQ(widened.dtype(), float32);
    EXPECT_TRUE(same(widened, expected, nan_matches));
  }
}

TEST(Safetensors, RefusesDamageByNameWithoutAllocating) {
  const std::string whole = framed(one_tensor("F32", "[1]", "[0,4]"), "abcd");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "cut short"},
      {whole.substr(0, 20), "cut short"},
      {whole.substr(0, whole.size() - 1), "cut short"},
      {whole + "x", "damaged"},
      {"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"},
      {std::string(8, '\xFF') + "{}", "not a safetensors file"},
      {"\x01\0\0\0\0\0\0\0{}"s, "header is damaged"},
      {framed("{]", ""), "header is damaged"},
      {framed(R"({"x":)" + std::string(100'000, '[') + std::string(100'000, ']') + "}", ""), "more than 64 deep"},
      {framed(R"({"__metadata__":{"a":1}})", ""), "header is damaged"},
      {framed(one_tensor("F32", "[1000000000]", "[0,4000000000]"), "abcd"), "cut short"},
      {framed(one_tensor("F32", "[1000000000]", "[0,4]"), "abcd"), "offsets are 0 and 4"},
      {framed(one_tensor("F32", "[0,4294967296,4294967296]", "[0,0]"), ""), "impossibly large"},
      {framed(one_tensor("F32", "[-1]", "[0,4]"), "abcd"), "negative"},
      {framed(one_tensor("F32", "[1]", "[4,8]"), "abcdabcd"), "starts at 4"},
      {framed(one_tensor("F32", "[1,1,1,1,1,1,1,1,1]", "[0,4]"), "abcd"), "at most 8 dimensions"},
      {framed(one_tensor("F99", "[1]", "[0,4]"), "abcd"), "F99"},
      {framed(one_tensor("I16", "[2]", "[0,4]"), "abcd"), "I16"}};
  const ScratchFolder folder;
  reset_peak_memory(cpu);
  for (const auto& [bytes, reason] : cases) {
    write_file(folder / "bad file", bytes);
    EXPECT_TRUE(throws([&] { load_safetensors(folder / "bad file"); }, {"bad file", reason}));
  }
  EXPECT_EQ(memory_stats(cpu).peak_bytes, memory_stats(cpu).used_bytes);
  EXPECT_TRUE(throws([&] { load_safetensors(folder / "missing"); }, {"missing", "No such file"}));
  EXPECT_TRUE(throws([&] { load_safetensors(folder.path()); }, {"not a regular file"}));
}

TEST(Safetensors, RefusesWhatItCannotStore) {
  const ScratchFolder folder;
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "a", {{{"x", Tensor()}}}); }, {"\"x\" is undefined"}));
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "a", {{{"__metadata__", ones({1})}}}); }, {"__metadata__"}));
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "a", {{}, {{"k", "\xE9"}}}); }, {"UTF-8"}));
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "no/a", {}); }, {"no/a", "No such file"}));
  EXPECT_TRUE(throws([&] { save_safetensors(folder.path(), {}); }, {"not a regular file"}));
  EXPECT_EQ(count_entries(folder.path()), 0);
}

TEST(AtomicFile, ChangesNothingUntilItCommits) {
  const ScratchFolder folder;
  const auto is_private = fs::perms::owner_read | fs::perms::owner_write;
  write_file(folder / "a", "old");
  fs::permissions(folder / "a", is_private);
  AtomicFile(folder / "a").write("dropped");
  EXPECT_EQ(count_entries(folder.path()), 1);

  AtomicFile file(folder / "a");
  file.write("new");
  EXPECT_TRUE(throws([&] { const AtomicFile second(folder / "a"); }, {"another writer"}));
  EXPECT_EQ(read_file(folder / "a"), "old");
  file.commit();
  EXPECT_EQ(read_file(folder / "a"), "new");
  EXPECT_EQ(fs::status(folder / "a").permissions(), is_private);
}

TEST(AtomicFile, LeavesNoPileOfPartialFilesWhenKilled) {
  const ScratchFolder folder;
  write_file(folder / "a", "old");
  for (int kills = 0; kills < 3; ++kills) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      AtomicFile file(folder / "a");
      file.write("a long half of something");
      raise(SIGKILL);
    }
    waitpid(child, nullptr, 0);
    EXPECT_EQ(read_file(folder / "a"), "old");
    EXPECT_EQ(count_entries(folder.path()), 2);
  }
  AtomicFile file(folder / "a");
  file.write("new");
  file.commit();
  EXPECT_EQ(read_file(folder / "a"), "new");
  EXPECT_EQ(count_entries(folder.path()), 1);
}

TEST(AtomicFile, KeepsTheOldContentWhenAWriteFails) {
  const ScratchFolder folder;
  write_file(folder / "a", "old");
  AtomicFile file(folder / "a");
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit full{2, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  const auto refused = throws([&] { file.write("too much"); }, {"cannot write", "too large"});
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);

  EXPECT_TRUE(refused);
  EXPECT_TRUE(throws([&] { file.commit(); }, {"cannot write"}));
  EXPECT_EQ(read_file(folder / "a"), "old");
  EXPECT_EQ(count_entries(folder.path()), 1);
}

TEST(StoredTypes, ThatAreUnknownSpoilOnlyTheirOwnTensor) {
  const ScratchFolder folder;
  const std::string header = R"({"__metadata__":{"k":"v"},"a":{"data_offsets":[0,1],"dtype":"U8","shape":[1]},)"
                             R"("b":{"data_offsets":[1,9],"dtype":"C64","shape":[1]},)"
                             R"("c":{"data_offsets":[9,10],"dtype":"F8_E8M0","shape":[1]}})";
  write_file(folder / "mixed", framed(header, "\7abcdefghi"));
  EXPECT_EQ(load_safetensors(folder / "mixed", {.metadata_only = true}).metadata.at("k"), "v");
  EXPECT_EQ(load_safetensors(folder / "mixed", {.prefix = "a"}).tensors.at("a").item(), 7);
  EXPECT_TRUE(throws([&] { load_safetensors(folder / "mixed"); }, {"\"b\"", "C64"}));
}

}  // namespace
}  // namespace flashgrad::test
