// The subcommands, and how they print. command_line.cpp fills in their options. Each returns the exit status, or
// throws.
#pragma once

#include "../run.h"
#include "../sampler.h"
#include "help.h"

namespace CLI {
class App;
}

namespace flashgrad::gpt::cli {

/// A result, to standard output. Throws if it cannot be written.
void print(std::string_view text);
/// Progress, to standard output. A failed write does not end the run; `check_output` reports it afterwards.
void print_progress(std::string_view text);
/// The progress bar's own escapes.
void control_terminal(std::string_view codes);
/// A note or an error, to standard error. A terminal gets it wrapped, except for its indented lines.
void tell(std::string_view message);

/// Throws if progress could not be written, unless its reader had just gone away.
void check_output();

/// What this program was started as, without its folder.
std::string program_name();
/// The shell word that starts this program again from the working folder.
std::string program_as_typed();

/// CLI11 reads "[a,b]" as a list, "++" as the end of a command, and "--flag=" as waiting for the next argument. So such
/// an argument gets a mark at its end that none can have, and the option that takes it drops the mark.
inline constexpr char literal_mark = '\0';

/// Sets the flags of `app` that the command line has left out from a TOML file, and then runs the command. An error
/// about such a flag names its line.
int run_with_config(CLI::App& app, const std::string& file, const std::vector<CommandInfo>& commands,
                    const std::function<int()>& command);

/// Which model a command works on, and where.
struct ModelChoice {
  std::string path;
  std::string checkpoint;  ///< "best", "last", or empty for `load_any_model`'s default
  std::string device = "auto";
  bool quiet = false;
  std::string dtype = "stored";  ///< that of the weights; "auto" also keeps a Llama's bfloat16
};

/// Unless quiet, says on standard error which file and device it chose.
LoadedAnyModel open_model(const ModelChoice& choice);

struct TrainCommand {
  RunOptions run;
  std::string resume;  ///< the folder
};
/// Joins the other ranks, settles the folder, and calls `work`. With no --out or --resume, the folder is the first of
/// runs/1, runs/2... that is free, and is removed again if nothing is written into it.
int with_run_options(const TrainCommand& command, const std::function<int(const RunOptions&)>& work);
int run(const TrainCommand& command);

struct SweepCommand {
  TrainCommand train;
  std::vector<std::string> vary;
  std::optional<int64_t> seeds;
};
int run(const SweepCommand& command);

struct EvalCommand {
  ModelChoice model;
  std::vector<std::string> data;
  std::string encoding = "auto";
  std::string items;    ///< empty for the model's own rule
  int64_t context = 0;  ///< 0 for the model's
  std::string replace_unseen;
  bool json = false;
};
int run(const EvalCommand& command);

struct ScoreCommand : EvalCommand {};
int run(const ScoreCommand& command);

/// What `sample` and `chat` share.
struct SamplingCommand {
  ModelChoice model{.dtype = "auto"};
  SampleOptions options{};  ///< except for the next two, whose defaults are not fixed
  std::optional<int64_t> tokens;
  std::optional<uint64_t> seed;
  bool json = false;

  /// With the seed, or else a new one. Throws if a flag is out of range.
  SampleOptions checked_options() const;
  /// `tokens`, or else enough for the items that the model was trained on.
  int64_t tokens_for(const LoadedAnyModel& loaded) const;
};

struct SampleCommand : SamplingCommand {
  std::string prompt;
  int64_t samples = 1;
  bool only_new = false;
  bool has_temperature = false;  ///< without one, a model of pairs is greedy
  double seconds = 0;            ///< if positive, the text is cut after this time
};
using Show = std::function<void(std::string_view)>;
int run(const SampleCommand& command, const Show& show = print);

struct ChatCommand : SamplingCommand {
  std::optional<std::string> system;
};
int run(const ChatCommand& command);

struct ExportCommand {
  ModelChoice model;
  std::string to;
  bool overwrite = false;
  bool adapter = false;
  std::string base;  ///< of the adapter; empty for the folder that the run started from
};
int run(const ExportCommand& command);

struct CompareCommand {
  std::vector<std::string> runs;
  std::string out = "compare.html";
  bool json = false;
};
int run(const CompareCommand& command);

}  // namespace flashgrad::gpt::cli
