// sweep and compare: several runs, and their verdict.
#include <flashgrad/nn/distributed.h>

#include "../report/plain_text.h"
#include "../report/report.h"
#include "../store/sweep_record.h"
#include "../util/strings.h"
#include "commands.h"
#include "sweep_display.h"

namespace flashgrad::gpt::cli {
namespace {

int sweep_and_show(const detail::SweepOptions& options) {
  SweepDisplay display;
  const detail::SweepResult result = detail::sweep(options, {display, write_report}, display);
  const std::string folder = path_argument(result.folder);
  if (result.kept_earlier_sweep) {
    display.say(fmt::format("No run has saved, so {} still holds its earlier sweep.", folder));
    return result.stopped ? Display::exit_status() : 1;
  }
  if (result.stopped) {
    display.suggest("Saved. Continue with", "sweep --resume " + folder);
    return Display::exit_status();
  }
  if (result.all_diverged) throw Error("every run of the sweep in " + folder + " has diverged");
  if (distributed::rank() != 0) return 0;

  const Comparison comparison(result.folders);
  display.say("\n" + comparison.verdicts());
  if (const std::string caveat = comparison.caveat(); !caveat.empty()) display.notice(caveat);
  const std::filesystem::path page = result.folder / detail::sweep_page_name;
  comparison.write_page(page);
  display.say("The curves are in " + path_argument(page));
  display.suggest("For narrower intervals, add seeds",
                  fmt::format("sweep --resume {} --seeds {}", folder, 2 * result.seeds));
  return 0;
}

}  // namespace

int run(const SweepCommand& command) {
  return with_run_options(command.train, [&](const RunOptions& run) {
    return sweep_and_show({run, command.vary, command.seeds});
  });
}

int run(const CompareCommand& command) {
  const Comparison comparison({command.runs.begin(), command.runs.end()});
  print(command.json ? comparison.json() : detail::wrapped(comparison.table()));
  if (const std::string caveat = comparison.caveat(); !caveat.empty()) tell(caveat);
  comparison.write_page(command.out);
  tell("The curves are in " + path_argument(command.out));
  return 0;
}

}  // namespace flashgrad::gpt::cli
