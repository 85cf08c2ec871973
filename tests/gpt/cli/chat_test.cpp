// tests/fixtures/chat.py has what the model has learned to answer.
#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

class Chat : public Program {
 protected:
  Chat() { std::filesystem::copy(fixture("chat/model"), scratch / "model"); }

  static std::string command(const std::string& flags) {
    return gpt("chat model --device cpu --dtype float32 " + flags);
  }
  Outcome say(const std::string& lines, const std::string& flags = "") const {
    write_file(scratch / "in", lines);
    return shell(command("--temperature 0 " + flags + " <in"));
  }
};

TEST_F(Chat, RepliesToEachLineAndRemembers) {
  const Outcome outcome = say("poem\nagain\nhi\n");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, repeated("Roses are red,\n\nviolets are blue.\n", 2) + "Hello!\n");
  EXPECT_FALSE(contains(outcome.err, "note"));
  EXPECT_EQ(say("hi", "--system 'Speak French.'").out, "Bonjour à toi\n");
  EXPECT_EQ(say("").status, 0);
}

TEST_F(Chat, AFileAsPeopleSaveItGivesTheSameReplies) {
  EXPECT_EQ(say("\uFEFFhi\r\n\r\n \t\r\nagain\rbeep", "--json").out, say("hi\nagain\nbeep\n", "--json").out);
}

TEST_F(Chat, JsonHasAReplyOnEachLineAndSaysWhichWereCut) {
  const Outcome outcome = say("hi\npoem\n", "--json --tokens 5");
  const size_t end = outcome.out.find('\n');
  const auto first = nlohmann::json::parse(outcome.out.substr(0, end));
  const auto second = nlohmann::json::parse(outcome.out.substr(end));
  EXPECT_EQ(first["text"], "Hello!");
  EXPECT_EQ(first["whole"], true);
  EXPECT_EQ(first["tokens"], 3);
  EXPECT_EQ(second["text"], "Roses are red,");
  EXPECT_EQ(second["whole"], false);
  EXPECT_TRUE(mentions(outcome.err, {"cut at --tokens 5"}));
  EXPECT_EQ(say("poem\n", R"(--stop ',\n')").out, "Roses are red\n");
}

TEST_F(Chat, ASeedRepeatsTheReplies) {
  write_file(scratch / "in", "hi\nhi\n");
  const auto replies = [&](const std::string& seed) {
    return succeed(command("--temperature 9 --tokens 6 --repetition-penalty 1.2 --seed " + seed + " <in"));
  };
  const std::string first = replies("1");
  EXPECT_EQ(replies("1 --no-cache"), first);
  EXPECT_NE(replies("5"), first);
}

TEST_F(Chat, ALongConversationForgetsItsOldestTurnsButNotTheSystemMessage) {
  const Outcome outcome = say(repeated("hi\n", 9), "--system 'Speak French.'");
  EXPECT_EQ(outcome.out, repeated("Bonjour à toi\n", 9));
  EXPECT_TRUE(mentions(outcome.err, {"filled the context of 96 tokens", "oldest exchanges"}));
}

TEST_F(Chat, WhatCannotBeSentEndsAPipeWithItsCause) {
  const std::pair<std::string, std::string> cases[] = {{"caf\xE9", "0xE9 at offset 3"},
                                                       {std::string("h\0i\0", 4), "0x00"},
                                                       {std::string(90, 'x'), "context of 96"},
                                                       {std::string(5 << 20, ' '), "too long"}};
  for (const auto& [line, cause] : cases) {
    const Outcome outcome = say("hi\n" + line + "\nhi\n");
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(outcome.out, "Hello!\n");
    EXPECT_TRUE(mentions(outcome.err, {"in turn 2", cause}));
  }
  EXPECT_TRUE(mentions(say("", "--system " + std::string(99, 'x')).err, {"the system message takes"}));
  EXPECT_TRUE(mentions(say("", "--repetition-penalty 0").err, {"--repetition-penalty must be"}));
  std::filesystem::remove(scratch / "model/chat_template.jinja");
  EXPECT_TRUE(mentions(say("hi\n").err, {"cannot chat with model", "no chat template"}));
}

TEST_F(Chat, ARunEndsWithAReplyInItsOwnConversation) {
  const auto chat = [](const std::string& system) {
    return R"({"messages": [{"role": "system", "content": ")" + system +
           R"("}, {"role": "user", "content": "hi"}, {"role": "assistant", "content": "x"}]})";
  };
  write_file(scratch / "chats.jsonl", chat("S"));
  write_file(scratch / "french.jsonl", chat("Speak French."));
  write_file(scratch / "poem.jsonl",
             replaced(replaced(chat("S"), "hi", "poem"), R"({"role": "system", "content": "S"}, )", ""));
  const auto tune = [&](const std::string& flags) {
    return succeed(
        gpt("train --init-from model --items chat --data chats.jsonl --out run --overwrite --steps 1 --lr 1e-9 "
            "--device cpu --dtype float32 " +
            flags));
  };
  EXPECT_TRUE(
      mentions(tune("--val-data french.jsonl"), {"chat run", "input   hi\n model  Bonjour à toi\n truth  x\n"}));
  EXPECT_TRUE(mentions(tune("--val-data poem.jsonl --context 24"), {" model  Roses", "...\n truth  x\n"}));
}

TEST_F(Chat, InATerminalABadLineIsSkippedAndEscapesAreShownAsText) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  ASSERT_TRUE(terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0);
  const std::string name = ptsname(terminal);
  const pid_t process = start(command("--temperature 0 <" + name + " >" + name));
  const std::string typed = "\xFF\nbeep\n\x04";
  ASSERT_EQ(write(terminal, typed.data(), typed.size()), typed.size());
  const Outcome outcome = finish(process);
  std::string screen;
  for (char byte = 0; read(terminal, &byte, 1) == 1;) screen += byte;
  ::close(terminal);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(mentions(outcome.err, {"\n> Not sent: the message must be UTF-8"}));
  EXPECT_TRUE(mentions(screen, {"␛[31mred␇"}));
}

}  // namespace
}  // namespace flashgrad::test
