#include <fmt/format.h>

#include "../report/report.h"
#include "commands.h"

namespace flashgrad::gpt::cli {

int run(const CompareCommand& command) {
  const Comparison comparison({command.runs.begin(), command.runs.end()});
  print(command.json ? comparison.json() + "\n" : comparison.table());
  if (const std::string caveat = comparison.caveat(); !caveat.empty()) tell(caveat);
  comparison.write_page(command.out);
  tell(fmt::format("The curves are in {}.", command.out));
  return 0;
}

}  // namespace flashgrad::gpt::cli
