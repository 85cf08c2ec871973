#include <flashgrad/gpt/report.h>
#include <fmt/core.h>

#include "commands.h"

namespace flashgrad::gpt::cli {

int run(const CompareCommand& command) {
  const Comparison comparison({command.runs.begin(), command.runs.end()});
  fmt::print("{}", comparison.table());
  std::fflush(stdout);
  if (const std::string caveat = comparison.caveat(); !caveat.empty()) fmt::print(stderr, "{}\n", caveat);
  comparison.write_page(command.out);
  fmt::print(stderr, "The curves are in {}.\n", command.out);
  return 0;
}

}  // namespace flashgrad::gpt::cli
