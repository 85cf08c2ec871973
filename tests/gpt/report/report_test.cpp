#include <flashgrad/gpt/report/report.h>
#include <flashgrad/gpt/store/private_file.h>

#include <set>

#include "small_models.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

const std::string markup = "</pre><script>alert('&')</script>\"";
const std::string escaped_markup = "&#60;/pre&#62;&#60;script&#62;alert(&#39;&#38;&#39;)&#60;/script&#62;&#34;";

int count(const std::string& text, const std::string& part) {
  int found = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
  return found;
}

/// The training loss falls throughout. The validation loss is lowest, at 2, halfway.
std::vector<gpt::Metric> overfitting_run(int64_t steps) {
  std::vector<gpt::Metric> metrics;
  for (int64_t step = 1; step <= steps; ++step) {
    const double done = static_cast<double>(step) / static_cast<double>(steps);
    metrics.push_back({step, 3 - 2 * done, 1e-3, 10, 12'500, 100 * done});
    if (step % (steps / 10) != 0) continue;
    metrics.back().val_loss = 2 + std::abs(done - 0.5);
    metrics.back().sample = markup + "\x1B\xFF";
  }
  return metrics;
}

class Pages : public testing::Test {
 protected:
  std::string report(const std::vector<gpt::Metric>& metrics) const {
    const gpt::Settings settings{.model = model.config(), .data = {markup}};
    gpt::write_report(folder.path(), model, {settings, tokenizer}, metrics);
    return read_file(folder / "report.html");
  }

  fs::path make_run(const std::string& name, int64_t seed, const std::string& text_digest) const {
    fs::create_directory(folder / name);
    const gpt::CheckpointInfo info{{.seed = seed}, tokenizer, {.text_digest = text_digest}};
    gpt::save_checkpoint(folder / name / "last.safetensors", info, model);
    gpt::detail::save_private_file(folder / name, info, {});
    std::string lines;
    for (const gpt::Metric& metric : overfitting_run(100 * seed)) lines += to_json_line(metric);
    write_file(folder / name / "metrics.jsonl", lines);
    return folder / name;
  }

  std::string aux_loss_chart(const std::vector<gpt::Metric>& metrics) const {
    const std::string page = report(metrics);
    const size_t start = page.find("<figcaption>Auxiliary losses");
    return page.substr(start, page.find("</figure>", start) - start);
  }

  ScratchFolder folder;
  gpt::Tokenizer tokenizer = tokenizer_of(markup);
  gpt::Gpt model = random_model(small_config(tokenizer.size()));
};

TEST_F(Pages, ShowTheRunAndKeepItsTextAsText) {
  const std::string page = report(overfitting_run(100));
  for (const char* part :
       {"<b>2.0000</b>", "at step 50", "12.5k", "1 min 40 s", "has risen from 2.0000 at step 50", "--lr"}) {
    EXPECT_TRUE(contains(page, part)) << part;
  }
  EXPECT_EQ(count(page, "<figure"), 4);
  EXPECT_EQ(count(page, "data:image/bmp"), 4);
  EXPECT_EQ(count(page, escaped_markup + "␛\uFFFD</pre>"), 9);
  EXPECT_FALSE(contains(page, "--data"));
  for (const char* part : {"<script", "><</text>", "://", "src=", "href="}) EXPECT_FALSE(contains(page, part)) << part;
}

TEST_F(Pages, SayWhatEachSampleWasPromptedWith) {
  const gpt::Tokenizer lines = tokenizer_of(markup + "\n");
  const gpt::Gpt reader = random_model(small_config(lines.size()));
  gpt::write_report(folder.path(), reader, {{.model = reader.config()}, lines}, overfitting_run(100));
  EXPECT_EQ(count(read_file(folder / "report.html"), ">↵</code> <small>a line end</small></p><pre"), 9);
}

TEST_F(Pages, ShowAChatsPromptOnlyIfTheyMayQuoteIt) {
  const gpt::Metric metric{.step = 1, .val_loss = 2, .sample = "alert", .answers = {{markup, "alert", "truth"}}};
  for (const int64_t quoted : {0, 1}) {
    const gpt::Settings settings{.model = model.config(), .items = "chat", .report_answers = quoted};
    gpt::write_report(folder.path(), model, {settings, tokenizer}, {metric});
    const std::string page = read_file(folder / "report.html");
    EXPECT_EQ(count(page, escaped_markup + "</code>"), quoted);
    EXPECT_EQ(count(page, "a validation chat, not shown"), 1 - quoted);
  }
}

TEST_F(Pages, StaySmallForALongRun) { EXPECT_LT(report(overfitting_run(100'000)).size(), 60'000); }

TEST_F(Pages, DrawRunsWithLittleToShow) {
  const gpt::Metric first{.step = 1, .train_loss = 2, .val_loss = 2};
  const gpt::Metric diverged{.step = 2, .train_loss = INFINITY};
  for (const std::vector<gpt::Metric>& metrics : {std::vector<gpt::Metric>{}, {first}, {first, diverged}}) {
    const std::string page = report(metrics);
    const size_t start = page.find("<figure");
    const std::string charts = page.substr(start, page.rfind("</figure>") - start);
    EXPECT_FALSE(contains(charts, "nan") || contains(charts, "inf")) << charts;
  }
}

TEST_F(Pages, PlotAuxiliaryLossesOverTheStepsThatHaveThem) {
  const std::string chart = aux_loss_chart({{.step = 1, .aux_losses = {{markup, -1}}},
                                            {.step = 2},
                                            {.step = 3, .aux_losses = {{markup, NAN}}},
                                            {.step = 4, .aux_losses = {{markup, -0.5}, {"once", 1}}}});
  EXPECT_EQ(count(chart, "<polyline"), 2);
  // The plot is 440 by 220, from step 0 to 4, and from 1.1 at the top to -1.
  for (const char* part : {"points='110.0,220.0 440.0,167.6 '", ">-0.5</text>", "<title>1 at 4</title>", "once</span>"})
    EXPECT_TRUE(contains(chart, part)) << part << " in " << chart;
  EXPECT_TRUE(contains(chart, escaped_markup));
  EXPECT_FALSE(contains(chart, "<script") || contains(chart, "nan"));
}

TEST_F(Pages, TellManyAuxiliaryLossesApart) {
  std::vector<gpt::Metric> metrics = overfitting_run(2000);
  for (gpt::Metric& metric : metrics) {
    for (int layer = 0; layer < 24; ++layer) metric.aux_losses["layer " + std::to_string(layer)] = -1 - layer;
  }
  const std::string chart = aux_loss_chart(metrics);
  EXPECT_EQ(count(chart, "<polyline"), 24);
  EXPECT_LT(chart.size(), 24 * 3000);
  std::set<std::string> strokes;
  for (size_t at = 0; (at = chart.find("<polyline", at + 1)) != std::string::npos;)
    strokes.insert(chart.substr(at, chart.find("points=", at) - at));
  EXPECT_EQ(strokes.size(), 24);
}

TEST_F(Pages, CompareResultsAndTheSettingsThatDiffer) {
  const fs::path first = make_run("<b>one", 1, "text");
  const gpt::Comparison comparison({first, make_run("two", 2, "text")});
  const std::string table = comparison.table();
  EXPECT_EQ(count(table, "2.5000"), 2);
  EXPECT_TRUE(contains(table, "2.0000    100      2.5000")) << table;
  EXPECT_TRUE(contains(table, "--seed\n"));
  EXPECT_FALSE(contains(table, "--lr"));
  EXPECT_EQ(comparison.caveat(), "");

  comparison.write_page(folder / "compare.html");
  const std::string page = read_file(folder / "compare.html");
  EXPECT_EQ(count(page, "<polyline"), 8);
  EXPECT_TRUE(contains(page, "&#60;b&#62;one"));
  EXPECT_FALSE(contains(page, "<b>one"));

  EXPECT_TRUE(contains(gpt::Comparison({first, make_run("three", 1, "another")}).caveat(), "different texts"));
  EXPECT_TRUE(throws([&] { gpt::Comparison({first, folder / "missing"}).table(); }, {"missing", "not a run"}));
}

}  // namespace
}  // namespace flashgrad::test
