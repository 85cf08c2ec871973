// sweep and compare: several runs, and their verdict.
#include <flashgrad/nn/distributed.h>

#include "../report/report.h"
#include "../store/sweep_record.h"
#include "../train/sweep.h"
#include "../util/strings.h"
#include "commands.h"
#include "display.h"

namespace flashgrad::gpt::cli {

int run(const SweepCommand& command) {
  const detail::SweepOptions options{run_options(command.train), command.vary, command.seeds};
  distributed::init();
  Display display;
  const detail::SweepResult result = detail::sweep(
      options, {display, write_report}, [&](const std::filesystem::path& folder, size_t number, size_t count) {
        display.say(fmt::format("{}run {} of {}: {}", number > 1 ? "\n" : "", number, count, folder.string()));
      });
  if (result.kept_earlier_sweep) {
    display.say(fmt::format("No run has saved, so {} still holds its earlier sweep.", result.folder.string()));
    return result.stopped ? Display::exit_status() : 1;
  }
  if (result.stopped) {
    display.say(fmt::format("Saved. Continue with: {} sweep --resume {}", program_name(),
                            detail::shell_word(result.folder.string())));
    return Display::exit_status();
  }
  if (result.all_diverged) throw Error("every run of the sweep in " + result.folder.string() + " has diverged");
  if (distributed::rank() != 0) return 0;

  const Comparison comparison(result.folders);
  display.say("\n" + comparison.table());
  for (const std::filesystem::path& folder : result.diverged) display.say(folder.string() + " diverged.");
  if (const std::string caveat = comparison.caveat(); !caveat.empty()) display.notice(caveat);
  const std::filesystem::path page = result.folder / detail::sweep_page_name;
  comparison.write_page(page);
  display.say(fmt::format("The curves are in {}.", page.string()));
  return 0;
}

int run(const CompareCommand& command) {
  const Comparison comparison({command.runs.begin(), command.runs.end()});
  print(command.json ? comparison.json() : comparison.table());
  if (const std::string caveat = comparison.caveat(); !caveat.empty()) tell(caveat);
  comparison.write_page(command.out);
  tell(fmt::format("The curves are in {}.", command.out));
  return 0;
}

}  // namespace flashgrad::gpt::cli
