// Seeded sequences of commands, kills and failed writes: none loses a run's best checkpoint, or mixes two runs.
#include <nlohmann/json.hpp>
#include <set>

#include "program.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

/// Each command that starts runs has a learning rate of its own, by which their checkpoints and metrics are known.
struct FolderState {
  double lr = 0;
  int64_t step = 0;  ///< that a resumed run goes on from
  double best_loss = INFINITY;
};

class FolderHistories : public Program, public testing::WithParamInterface<unsigned> {
 protected:
  FolderHistories() {
    program = FLASHGRAD_FAULTY_GPT;
    write_file(scratch / "text.txt", prose(200));
  }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  }

  /// Sets `target` and `overwrites` to suit.
  std::string draw_command(int number) {
    target = one_of({"a", "b", "s", "s"});
    const std::string verb = target == "s" ? "sweep" : "train";
    const std::string stop = one_of({"", "", " --stop-after 3", " --stop-after 5"});
    const bool resumes = exists(scratch / target) && random() % 3 == 0;
    overwrites = !resumes && random() % 5 > 0;
    if (resumes) return verb + " --resume " + target + stop;

    const gpt::Overrides settings = {{"lr", std::to_string(0.01 + 1e-4 * number)},
                                     {"steps", "6"},
                                     {"eval-every", "2"},
                                     {"save-every", one_of({"0", "1", "3"})},
                                     {"split", "last"}};
    const std::string source = one_of({"", "", "a", "s/seed=1", "s/seed=2"});
    return verb + train(target, settings).substr(5) + stop + (overwrites ? " --overwrite" : "") +
           (target == "s" ? one_of({" --seeds 1", " --seeds 2"}) : "") +
           (source.empty() || !exists(scratch / source) ? "" : " --init-from " + source);
  }

  /// Of all the files that a reader finds there.
  static std::set<double> rates_in(const fs::path& folder) {
    std::set<double> rates;
    for (const gpt::Which which : {gpt::Which::last, gpt::Which::best}) {
      const fs::path file = checkpoint_path(folder, which);
      if (exists(file)) rates.insert(gpt::load_model(file).settings.lr);
    }
    if (exists(folder / "metrics.jsonl") && !gpt::read_metrics(folder).empty())
      rates.insert(gpt::read_metrics(folder).front().lr);
    return rates;
  }

  /// Resumes a copy to its end, which shows what the folder is worth.
  std::optional<FolderState> state_of(const std::string& name) const {
    if (!exists(scratch / name)) return {};
    EXPECT_LE(rates_in(scratch / name).size(), 1) << name << " mixes runs";
    Workshop shop;
    const fs::path copy = shop.scratch / "run";
    fs::copy(scratch / name, copy, fs::copy_options::recursive);
    // A finished run is extended, so that every run takes a step.
    if (throws([&] { shop.resume("run", {{"steps", "7"}, {"eval-every", "7"}}); }, {"no run to resume"})) {
      EXPECT_TRUE(rates_in(scratch / name).empty()) << name;
      return {};
    }
    FolderState state{shop.outline.settings.lr, shop.outline.steps_taken};
    EXPECT_EQ(rates_in(copy), std::set{state.lr}) << name;
    EXPECT_EQ(losses_of(copy).size(), 7) << name << "\n" << shop.notices;
    const fs::path best = checkpoint_path(scratch / name, gpt::Which::best);
    if (exists(best) && gpt::read_checkpoint_info(best).settings.lr == state.lr) {
      const gpt::Progress progress = gpt::read_checkpoint_info(best).progress;
      state.best_loss = progress.val_loss.value_or(INFINITY);
      EXPECT_GE(state.step, progress.step) << name << " goes on from an older checkpoint";
    }
    EXPECT_LE(gpt::load_model(copy).progress.val_loss, state.best_loss) << name;
    return state;
  }

  void expect_nothing_lost(const std::string& name, const FolderState& before) {
    const std::optional<FolderState>& now = states[name];
    if (now && now->lr == before.lr) {
      EXPECT_GE(now->step, before.step) << name;
      EXPECT_LE(now->best_loss, before.best_loss) << name;
    } else if (now) {
      EXPECT_TRUE(may_be_replaced.contains(name)) << name;
      EXPECT_GT(now->step, 0) << name << " was replaced by nothing";
    } else {
      // Only a smaller sweep removes a run, once it has finished.
      EXPECT_TRUE(name == "s/seed=2" && may_be_replaced.contains(name)) << name;
      EXPECT_EQ(states["s/seed=1"].value_or(FolderState()).step, 6);
    }
    if (!now || now->lr != before.lr) may_be_replaced.erase(name);
  }

  void expect_one_sweep() const {
    const Outcome compared = run("compare s --json --out page.html");
    if (compared.status == 0) {
      EXPECT_EQ(nlohmann::json::parse(compared.out)["groups"].size(), 1) << compared.out;
    }
  }

  std::mt19937 random{GetParam()};
  std::string target;
  bool overwrites = false;
  std::map<std::string, std::optional<FolderState>> states;
  std::set<std::string> may_be_replaced;  ///< a sweep that is resumed goes on replacing
};
INSTANTIATE_TEST_SUITE_P(, FolderHistories, testing::Range(0U, sanitized ? 1U : 4U));

TEST_P(FolderHistories, LoseNoBestCheckpointAndMixNoRuns) {
  for (int number = 0; number < (sanitized ? 10 : 25) && !HasFailure(); ++number) {
    const std::string arguments = draw_command(number);
    const std::string fault = one_of({"NO_FAULT", "KILL_AT", "KILL_AT", "DISK_FULL_AT", "INTERRUPT_AT"});
    // The first calls are those that replace a run.
    const std::string command = fault + "=" + std::to_string(1 + random() % one_of({30, 90})) + " " + gpt(arguments);
    SCOPED_TRACE(std::to_string(number) + ": " + command);
    shell(command);

    const std::vector<std::string> names =
        target == "s" ? std::vector<std::string>{"s/seed=1", "s/seed=2"} : std::vector{target};
    const auto before = states;
    for (const std::string& name : names) {
      if (target != "s") may_be_replaced.erase(name);
      if (overwrites) may_be_replaced.insert(name);
      states[name] = state_of(name);
    }
    for (const std::string& name : names) {
      if (before.contains(name) && before.at(name)) expect_nothing_lost(name, before.at(name).value_or(FolderState()));
    }
    if (target == "s") expect_one_sweep();
  }
}

}  // namespace
}  // namespace flashgrad::test
