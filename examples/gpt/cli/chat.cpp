// chat: a message from each line of standard input, and its reply as it is made.
#include "../data/chat.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>

#include "../data/items.h"
#include "../model/generation.h"
#include "../util/json.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

using detail::Message;

/// In bytes. Linux's terminals drop the rest of a longer line without a word.
constexpr size_t longest_typed_line = 4094;
constexpr size_t longest_piped_line = 1 << 22;

std::atomic<bool> is_reply_interrupted = false;

/// While it lives, the first Ctrl-C ends only the reply.
class ReplyInterruption {
 public:
  ReplyInterruption() {
    struct sigaction action = {};
    action.sa_handler = [](int /*number*/) { is_reply_interrupted = true; };
    action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
    is_reply_interrupted = false;
    sigaction(SIGINT, &action, &before_);
  }
  ~ReplyInterruption() { sigaction(SIGINT, &before_, nullptr); }
  ReplyInterruption(const ReplyInterruption&) = delete;

 private:
  struct sigaction before_ = {};
};

/// The next line that is not blank, without a byte-order mark. Reading stops once it is longer than
/// `longest_piped_line`.
std::optional<std::string> next_message(bool is_typed) {
  while (std::feof(stdin) == 0) {
    if (is_typed) std::fputs("\n> ", stderr);
    std::string line;
    // The empty line between a CR and its LF is skipped like any other.
    for (int byte = 0; line.size() <= longest_piped_line && (byte = std::getchar()) != EOF;) {
      if (byte == '\n' || byte == '\r') break;
      line += static_cast<char>(byte);
    }
    if (std::ferror(stdin) != 0) throw Error("cannot read standard input: " + std::generic_category().message(errno));
    if (is_typed && std::feof(stdin) != 0) tell("");
    if (line.size() > longest_piped_line) return line;
    if (line.starts_with("\uFEFF")) line.erase(0, 3);
    if (!detail::trimmed(line).empty()) return line;
  }
  return {};
}

void check_message_text(std::string_view text, const char* name, size_t longest) {
  if (text.size() > longest) fail("{} is too long: the limit is {} bytes", name, longest);
  // Zero bytes are the sign of UTF-16.
  if (const size_t valid = std::min(detail::valid_utf8_prefix(text), text.find('\0')); valid < text.size())
    fail("{} must be UTF-8 text, but has the byte 0x{:02X} at offset {}", name, static_cast<uint8_t>(text[valid]),
         valid);
}

/// As Llama 3.2's template writes it.
std::string todays_date() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%d %b %Y", localtime_r(&now, &local))};
}

class Conversation {
 public:
  Conversation(const ChatCommand& command, const LoadedAnyModel& loaded, SampleOptions options)
      : command_(command),
        tokenizer_(loaded.tokenizer),
        context_(loaded.model->config().context),
        template_(tokenizer_, detail::chat_layout(tokenizer_, todays_date())),
        options_(std::move(options)),
        sampler_(*loaded.model) {
    if (command.system) messages_.push_back({"system", *command.system});
    if (const int64_t size = std::ssize(template_.encode(messages_, true).ids); size >= context_)
      fail("the system message takes {} tokens with the template's own, and the context has {}", size, context_);
  }

  /// Returns the ids that ask for its reply. A message that cannot fit is an error, which changes nothing.
  std::vector<int64_t> add_question(const std::string& text) {
    std::vector<Message> kept = messages_;
    kept.push_back({"user", text});
    std::vector<int64_t> ids = template_.encode(kept, true).ids;
    const int64_t first_turn = command_.system ? 1 : 0;
    int64_t forgotten = 0;
    // Dropping a turn invalidates the cache, so drop enough at once for many more turns to fit.
    if (std::ssize(ids) + std::min(options_.tokens, context_ / 4) >= context_) {
      for (; std::ssize(ids) > context_ / 2 && std::ssize(kept) > first_turn + 1; ++forgotten) {
        kept.erase(kept.begin() + first_turn, kept.begin() + first_turn + 2);
        ids = template_.encode(kept, true).ids;
      }
    }
    if (std::ssize(ids) >= context_)
      fail("the message makes a prompt of {} tokens, and the context of {} must hold a reply too", ids.size(),
           context_);
    if (forgotten > 0) {
      tell(fmt::format("note: the conversation has filled the context of {} tokens, so the model forgets its {}",
                       context_, forgotten == 1 ? "oldest exchange" : fmt::format("{} oldest exchanges", forgotten)));
    }
    messages_ = std::move(kept);
    return ids;
  }

  void write_reply(std::vector<int64_t> prompt) {
    const int64_t prompt_tokens = std::ssize(prompt);
    SampleOptions options = options_;
    // Beyond the context, the sampler would drop the system message first.
    options.tokens = std::min(options.tokens, context_ - prompt_tokens);
    detail::TextStream stream(false, options.stop, [&](std::string_view piece) {
      if (!command_.json) print(piece);
      return true;
    });
    bool is_whole = false;
    int64_t tokens = 0;
    sampler_.generate({{std::move(prompt)}, {options_.seed++}}, options, [&](size_t /*row*/, int64_t id) {
      ++tokens;
      is_whole = id == template_.end_of_turn() || tokenizer_.is_end(id) || !stream.add(tokenizer_.token(id));
      return !is_whole && !is_reply_interrupted;
    });
    const std::string text = stream.finish();
    messages_.push_back({"assistant", text});
    print(command_.json
              ? detail::json_line(
                    {{"text", text}, {"whole", is_whole}, {"prompt_tokens", prompt_tokens}, {"tokens", tokens}})
              : "\n");
    if (is_whole || tokens < options.tokens) return;
    tell(tokens == options_.tokens
             ? fmt::format("note: the reply was cut at --tokens {}", tokens)
             : fmt::format("note: the reply was cut where it filled the context of {}", context_));
  }

 private:
  const ChatCommand& command_;
  const Tokenizer& tokenizer_;
  int64_t context_;
  detail::ChatTemplate template_;
  SampleOptions options_;  ///< with the next reply's seed
  detail::RowSampler sampler_;
  std::vector<Message> messages_;  ///< any system message, and then the user's and the assistant's alternately
};

}  // namespace

int run(const ChatCommand& command) {
  SampleOptions options = command.checked_options();
  check_message_text(command.system.value_or(""), "--system", longest_piped_line);

  const LoadedAnyModel loaded = open_model(command.model);
  if (detail::ItemRule(loaded.settings.items).kind == detail::ItemRule::pairs)
    tell("note: this model has learned pairs, and only sample --prompt asks it in their layout");
  options.tokens = command.tokens_for(loaded);
  Conversation conversation = detail::explaining(fmt::format("cannot chat with {}: ", command.model.path),
                                                 [&] { return Conversation(command, loaded, options); });
  if (!command.seed && options.temperature > 0) tell(fmt::format("--seed {} repeats these replies.", options.seed));
  const bool is_typed = isatty(STDIN_FILENO) != 0;
  if (is_typed) tell("Write a message on each line. Ctrl-C stops a reply, and Ctrl-D ends the chat.");

  for (int64_t turn = 1; const std::optional<std::string> message = next_message(is_typed); ++turn) {
    std::vector<int64_t> prompt;
    try {
      check_message_text(*message, "the message", is_typed ? longest_typed_line : longest_piped_line);
      prompt = conversation.add_question(*message);
    } catch (const Error& error) {
      // A person can try again, but a script's later messages would get replies that were not meant.
      if (!is_typed) fail("in turn {}, {}", turn, error.what());
      tell(fmt::format("Not sent: {}.", error.what()));
      continue;
    }
    std::optional<ReplyInterruption> interruption;
    if (is_typed) interruption.emplace();
    conversation.write_reply(std::move(prompt));
  }
  return 0;
}

}  // namespace flashgrad::gpt::cli
