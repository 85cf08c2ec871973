// Several runs side by side: as text, as JSON and as a page.
#include "../util/json.h"
#include "html.h"
#include "report.h"
#include "runs.h"

namespace flashgrad::gpt {

using namespace detail;

namespace {

/// Each group's difference from the first with its interval (a forest plot), as HTML. Empty if none has an interval.
std::string interval_chart(const std::vector<Group>& groups) {
  double reach = 0;
  for (const Group& group : groups) {
    if (group.interval) reach = std::max({reach, -group.interval->low, group.interval->high});
  }
  if (reach == 0) return "";
  // Positions are shares of the row's width, so that the dots stay round at any size.
  const auto place = [&](double difference) { return fmt::format("{:.2f}%", 50 + 48 * difference / reach); };

  std::string rows;
  for (size_t i = 0; i < groups.size(); ++i) {
    const Group& group = groups[i];
    if (!group.interval) continue;
    rows += fmt::format(
        "<span>{0}</span><svg height='28' role='img' aria-label='{0}'>"
        "<line x1='50%' x2='50%' y2='28' stroke='var(--faint)'/>"
        "<line x1='{1}' x2='{2}' y1='14' y2='14' stroke='{4}' stroke-width='3'/>"
        "<circle cx='{3}' cy='14' r='5' fill='{4}'/></svg>\n",
        escape(group.label), place(group.interval->low), place(group.interval->high), place(*group.difference),
        colour(i));
  }
  return fmt::format(
      "<figure class='card'><figcaption>Difference from {0}, with its 95% interval</figcaption>"
      "<div class='intervals'>{1}<span></span><svg height='22'><text x='2%' y='16'>-{2:.3g}, better</text>"
      "<text x='50%' y='16' text-anchor='middle'>0</text>"
      "<text x='98%' y='16' text-anchor='end'>+{2:.3g}, worse</text></svg></div></figure>\n",
      escape(groups[0].label), rows, reach);
}

const char* name(Verdict verdict) {
  constexpr const char* names[] = {"baseline",   "better",     "worse",         "within noise", "too few seeds",
                                   "unfinished", "other data", "other windows", "no effect"};
  return names[static_cast<int>(verdict)];
}

/// `per` is "a" in the JSON, which programs read.
std::string unit_of(const StoredRun& run, const char* per) {
  return run.in_bits_per_byte ? fmt::format("bits {} byte", per)
                              : fmt::format("nats {} {}", per, run.info.tokenizer.unit());
}

std::string describe_verdict(const Group& group, const Group& first) {
  const std::string pair = group.label + " and " + first.label;
  if (group.verdict == Verdict::other_data) return pair + " were trained on different data, so there is no verdict.";
  if (group.verdict == Verdict::other_sequences)
    return pair + " were evaluated on different sequences (--eval-windows), so there is no verdict.";
  if (group.verdict == Verdict::unfinished) return pair + " have not both finished, so there is no verdict.";
  if (group.verdict == Verdict::too_few_seeds) {
    return fmt::format("{} differ by {:.4f}, but telling that from noise takes at least two seeds of each.", pair,
                       std::abs(*group.difference));
  }
  const std::string method =
      group.paired ? fmt::format("paired over {} seeds", group.counted.size()) : "unpaired, since their seeds differ";
  if (group.verdict == Verdict::within_noise) {
    return fmt::format("The difference between {} is within the noise ({}).", pair, method);
  }
  return fmt::format("{} is {} than {} by {:.4f}, which is beyond the noise ({}).", group.label, name(group.verdict),
                     first.label, std::abs(*group.difference), method);
}

std::string describe_no_effect(const Group& group, const Group& earlier) {
  std::string flags;
  for (const auto& [name, values] : differing_settings({group.runs[0], earlier.runs[0]})) {
    if (name != "seed") flags += (flags.empty() ? "--" : " and --") + name;
  }
  return fmt::format("{} had no effect on the training: {} repeats {}.", flags, group.label, earlier.label);
}

std::string describe_changes(const StoredRun& run) {
  std::string text;
  for (const SettingChange& change : run.settings.changes) {
    text += fmt::format("{}--{} from {} to {} after step {}", text.empty() ? "" : ", ", change.name, change.before,
                        change.after, change.step);
  }
  return fmt::format("{} was resumed with other settings: {}.", run.name, text);
}

/// The runs of a group share a colour.
std::string comparison_curves(const std::vector<Group>& groups) {
  const auto of_each_run = [&](const auto& curve_of) {
    std::vector<Curve> curves;
    for (size_t i = 0; i < groups.size(); ++i) {
      for (const StoredRun* run : groups[i].runs) {
        Curve& curve = curves.emplace_back(curve_of(run->metrics));
        if (groups.size() == 1) curve.label = run->name;
        if (groups.size() > 1 && run == groups[i].runs[0]) curve.label = groups[i].label;
        if (groups.size() > 1) curve.style = i;
      }
    }
    return curves;
  };
  const auto validation = [&](Along along) {
    return of_each_run([&](const auto& metrics) { return validation_curve("", metrics, along); });
  };
  const auto steps = [&](double Metric::*value) {
    return of_each_run([&](const auto& metrics) { return step_curve("", metrics, value); });
  };
  return "<div class='grid charts'>" + chart("Validation loss", validation(Along::steps), Range::settled) +
         chart("Validation loss over time", validation(Along::seconds), Range::settled, Along::seconds) +
         chart("Training loss", steps(&Metric::train_loss), Range::settled) +
         chart("Tokens per second", steps(&Metric::tokens_per_s), Range::from_zero) + "</div>";
}

Rows run_rows(const std::vector<StoredRun>& runs) {
  Rows rows = {{"run", "best val", "at step", "last val", "train", "steps", "tokens/s", "time"}};
  std::vector<const StoredRun*> all;
  for (const StoredRun& run : runs) {
    const Results& results = run.results;
    rows.push_back({run.name, results.best_val_loss, results.best_step, results.val_loss, results.train_loss,
                    results.steps, results.tokens_per_s, results.time});
    all.push_back(&run);
  }
  if (std::ranges::any_of(runs, [](const StoredRun& run) { return run.results.right_share != "-"; })) {
    rows[0].emplace_back("right");
    for (size_t run = 0; run < runs.size(); ++run) rows[run + 1].push_back(runs[run].results.right_share);
  }
  for (const auto& [name, values] : differing_settings(all)) {
    rows[0].push_back("--" + name);
    for (size_t run = 0; run < runs.size(); ++run) rows[run + 1].push_back(values[run]);
  }
  return rows;
}

/// The last ones of `group_rows`.
constexpr int difference_columns = 3;

Rows group_rows(const std::vector<Group>& groups) {
  Rows rows = {{"group", "seeds", "mean", "stddev", "parameters", "tokens/s", "difference", "95% interval", "verdict"}};
  const auto loss = [](const std::optional<double>& value) { return value ? fmt::format("{:.4f}", *value) : "-"; };
  for (const Group& group : groups) {
    const std::string of_all = group.counted.size() < group.runs.size() ? fmt::format(" of {}", group.runs.size()) : "";
    const bool differs = group.difference && group.verdict != Verdict::baseline;
    rows.push_back({group.label, std::to_string(group.counted.size()) + of_all, loss(group.mean), loss(group.stddev),
                    with_commas(group.runs[0]->parameters),
                    group.tokens_per_s ? short_number(*group.tokens_per_s) : "-",
                    differs ? fmt::format("{:+.4f}", *group.difference) : "-",
                    group.interval ? fmt::format("{:+.4f} to {:+.4f}", group.interval->low, group.interval->high) : "-",
                    name(group.verdict)});
  }
  return rows;
}

/// A sentence for each group but the first, and for whatever else a reader of the figures must know.
std::vector<std::string> conclusions(const std::vector<StoredRun>& runs, const std::vector<Group>& groups) {
  std::vector<std::string> sentences;
  if (runs[0].in_bits_per_byte)
    sentences.emplace_back("The runs' tokenizers differ, so all losses are in bits per byte.");
  const auto best_is_not_counted = [](const StoredRun& run) { return run.judged_loss != run.results.lowest_val_loss; };
  if (std::ranges::any_of(runs, best_is_not_counted)) {
    sentences.emplace_back(
        "Some runs were evaluated more often (--eval-every), so the means take the best of equally many evaluations.");
  }
  const auto has_other_dtype = [&](const StoredRun& run) {
    return run.info.settings.dtype != runs[0].info.settings.dtype;
  };
  if (std::ranges::any_of(runs, has_other_dtype))
    sentences.emplace_back("Each run was evaluated in its own --dtype, whose rounding is part of a difference.");
  for (size_t i = 1; i < groups.size(); ++i) {
    const Group& group = groups[i];
    if (group.verdict != Verdict::no_effect) sentences.push_back(describe_verdict(group, groups[0]));
    if (group.repeats) sentences.push_back(describe_no_effect(group, groups[*group.repeats]));
  }
  for (const Group& group : groups) {
    for (const StoredRun* run : group.runs) {
      if (!run->settings.changes.empty()) sentences.push_back(describe_changes(*run));
      if (run->finished) continue;
      const bool counted = std::ranges::count(group.counted, run) > 0;
      sentences.push_back(fmt::format(
          "{} has not finished (step {} of {}), {}.", run->name, run->results.steps, run->info.settings.steps,
          counted ? "so its figures are not final" : "and is left out of its group's figures"));
    }
  }
  return sentences;
}

std::string page_body(const std::vector<StoredRun>& runs) {
  const std::vector<Group> groups = group_runs(runs);
  const std::string caveat = data_caveat(runs);
  std::string body = caveat.empty() ? "" : notice(caveat);
  if (runs.size() > 1) {
    body += section("Groups",
                    "Runs that differ only in their seed, by their best validation losses. Differences are from the "
                    "first group.",
                    html_table(group_rows(groups)) + html_list(conclusions(runs, groups)) + interval_chart(groups));
  }
  return body + section("Curves", "", comparison_curves(groups)) +
         section("Runs", "With the settings in which they differ.", html_table(run_rows(runs)));
}

}  // namespace

std::string Comparison::table() const {
  constexpr size_t widest_path = 48;
  const std::string text = text_table(run_rows(runs_), widest_path);
  if (runs_.size() > 1) return text + "\n" + verdicts();
  return runs_[0].settings.changes.empty() ? text : text + "\n" + harmless(describe_changes(runs_[0])) + "\n";
}

std::string Comparison::verdicts() const {
  // One table would be too wide, so what the groups measured stands above how they differ.
  Rows figures = group_rows(groups_);
  Rows differences;
  for (std::vector<std::string>& row : figures) {
    const auto first = row.end() - difference_columns;
    std::vector<std::string>& moved = differences.emplace_back(1, row[0]);
    moved.insert(moved.end(), first, row.end());
    row.erase(first, row.end());
  }
  std::string text = text_table(figures);
  if (groups_.size() > 1) text += "\n" + text_table(differences);
  const std::vector<std::string> sentences = conclusions(runs_, groups_);
  if (!sentences.empty()) text += "\n";
  for (const std::string& sentence : sentences) text += harmless(sentence) + "\n";
  return text;
}

std::string Comparison::json() const {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](const std::optional<double>& value) { return value ? Json(*value) : Json(); };
  const auto names = [](const std::vector<const StoredRun*>& runs) {
    Json folders = Json::array();
    for (const StoredRun* run : runs) folders.push_back(run->name);
    return folders;
  };
  Json groups = Json::array();
  for (const Group& group : groups_) {
    groups.push_back({{"label", group.label},
                      {"runs", names(group.runs)},
                      {"counted", names(group.counted)},
                      {"mean", or_null(group.mean)},
                      {"stddev", or_null(group.stddev)},
                      {"parameters", group.runs[0]->parameters},
                      {"tokens_per_s", or_null(group.tokens_per_s)},
                      {"difference", or_null(group.difference)},
                      {"interval", group.interval ? Json{group.interval->low, group.interval->high} : Json()},
                      {"paired", group.paired},
                      {"verdict", name(group.verdict)}});
  }
  return json_line({{"groups", groups}, {"unit", unit_of(runs_[0], "a")}});
}

std::string Comparison::caveat() const { return data_caveat(runs_); }

void Comparison::write_page(const std::filesystem::path& file) const {
  if (std::error_code ignored; exists(file, ignored) && !is_own_page(file))
    fail("{} is not a page of flashgrad's, so it is not replaced; choose another --out", file.string());
  // People pass the page on, so it names the runs without their paths.
  std::vector<std::filesystem::path> folders;
  folders.reserve(runs_.size());
  for (const StoredRun& run : runs_) folders.emplace_back(run.name);
  std::vector<StoredRun> renamed = runs_;
  for (size_t i = 0; const std::string& name : short_names(folders)) renamed[i++].name = name;
  write_html(file, "Runs compared", fmt::format("Losses are in {}; lower is better.", unit_of(runs_[0], "per")),
             page_body(renamed));
}

}  // namespace flashgrad::gpt
