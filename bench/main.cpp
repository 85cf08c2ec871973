#include <flashgrad/gpt/config/settings.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "bench.h"

namespace flashgrad::bench {
namespace {

std::map<std::string, Benchmark>& benchmarks() {
  static std::map<std::string, Benchmark> all;
  return all;
}

void add_command(CLI::App& program, const Benchmark& benchmark) {
  CLI::App* app = program.add_subcommand(benchmark.name, benchmark.help);
  const auto arguments = std::make_shared<Arguments>();
  const auto device = std::make_shared<std::string>("auto");
  if (!benchmark.cases_help.empty()) app->add_option("cases", arguments->cases, benchmark.cases_help);
  app->add_option("--device", *device, "auto, cpu or cuda")->capture_default_str();
  app->add_flag("--json", arguments->json, "Print one JSON object a line");
  for (const Flag& flag : benchmark.flags) {
    if (flag.by_default) {
      app->add_option("--" + flag.name, arguments->flags[flag.name] = *flag.by_default, flag.help)
          ->capture_default_str();
    } else {
      app->add_flag_callback(
          "--" + flag.name, [arguments, name = flag.name] { arguments->flags[name]; }, flag.help);
    }
  }
  app->callback([&benchmark, arguments, device] {
    arguments->device = gpt::choose_device(*device);
    benchmark.run(*arguments);
  });
}

}  // namespace

bool register_benchmark(Benchmark benchmark) {
  const std::string name = benchmark.name;
  return benchmarks().emplace(name, std::move(benchmark)).second;
}

}  // namespace flashgrad::bench

int main(int argc, char** argv) {
  try {
    CLI::App program("Times flashgrad. bench/compare.py runs this beside PyTorch.", "flashgrad-bench");
    program.require_subcommand(1);
    for (const auto& [name, benchmark] : flashgrad::bench::benchmarks())
      flashgrad::bench::add_command(program, benchmark);
    CLI11_PARSE(program, argc, argv);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "flashgrad-bench: " << error.what() << '\n';
    return 1;
  }
}
