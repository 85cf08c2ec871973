#include "html.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "../store/files.h"
#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr const char* style = R"(
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2430; --faint: #626d7c; --rule: #e1e5ea;
  --c0: #2563c9; --c1: #d9660b; --c2: #14875f; --c3: #b83a8c; --c4: #7451d1; --c5: #8a7400; --c6: #0c8aa3; --c7: #c73535; }
@media (prefers-color-scheme: dark) {
  :root { --page: #13171d; --card: #1b212a; --ink: #e4e8ee; --faint: #98a3b3; --rule: #2e3743;
    --c0: #6ea3f7; --c1: #f5a04f; --c2: #4cc79b; --c3: #ea7fc3; --c4: #ab92f5; --c5: #d6c04a; --c6: #52c5db; --c7: #f27d7d; }
}
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 1120px; padding: 32px 20px 64px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; font-variant-numeric: tabular-nums; }
h1 { margin: 0; font-size: 26px; overflow-wrap: anywhere; }
h2 { margin: 36px 0 0; font-size: 19px; }
h3, figcaption { margin: 0 0 6px; font-size: 14px; font-weight: 600; }
.note { margin: 0 0 12px; color: var(--faint); }
.card { margin: 0; min-width: 0; padding: 14px 16px; background: var(--card); border: 1px solid var(--rule); border-radius: 8px; }
.notice { margin: 12px 0; border-left: 4px solid var(--c1); }
.grid { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(min(var(--least), 100%), 1fr)); }
.figures { --least: 160px; margin-top: 20px; }
.figures b { display: block; font-size: 23px; line-height: 1.3; }
.figures span, small { color: var(--faint); font-size: 13px; font-weight: 400; }
.charts { --least: 420px; }
.samples, .settings { --least: 320px; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px; }
th, td { padding: 5px 14px 5px 0; text-align: left; vertical-align: top; }
td { border-top: 1px solid var(--rule); white-space: nowrap; }
.settings td + td { white-space: normal; overflow-wrap: anywhere; }
.answers td { white-space: pre-wrap; overflow-wrap: anywhere; }
pre { margin: 0; font: 13px/1.45 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
.prompt { margin: 0 0 8px; padding: 3px 8px; border-left: 3px solid var(--c0); background: var(--page); }
.prompt code { font: 13px/1.45 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; color: var(--c0); }
svg { display: block; width: 100%; }
svg text { fill: var(--faint); font-size: 12px; }
.rule { stroke: var(--rule); }
.legend { display: flex; flex-wrap: wrap; gap: 0 16px; font-size: 13px; overflow-wrap: anywhere; }
.legend svg { display: inline; width: 24px; height: 10px; margin-right: 5px; }
ul { padding-left: 20px; overflow-wrap: anywhere; }
.intervals { display: grid; gap: 0 16px; grid-template-columns: fit-content(40%) minmax(0, 1fr); align-items: center;
  font-size: 13px; overflow-wrap: anywhere; }
.maps { position: relative; min-height: 540px; padding-right: 540px; }
.heads { display: grid; gap: 4px; grid-template-columns: repeat(auto-fill, minmax(var(--least), 1fr)); margin-bottom: 10px; }
.heads label { cursor: pointer; }
.heads input { position: absolute; opacity: 0; }
.heads i, .enlarged i { display: block; aspect-ratio: 1; background: var(--map) 0 0 / 100% 100%; image-rendering: pixelated;
  outline: 1px solid var(--rule); }
.heads :checked + i { outline: 2px solid var(--c1); }
.heads :focus-visible + i { outline: 3px dotted var(--c1); }
.enlarged { display: none; }
:checked ~ .enlarged { display: block; }
.enlarged, .tokens { position: absolute; top: 14px; right: 16px; width: 500px; }
.enlarged b { margin-left: 100px; }
.enlarged i { position: absolute; top: 110px; right: 0; width: 400px; }
.tokens { top: 24px; pointer-events: none; }
.tokens text { font: 11px ui-monospace, monospace; fill: var(--ink); }
@media (max-width: 820px) {
  .maps { min-width: 532px; padding: 540px 16px 14px; }
}
)";

constexpr size_t max_points = 200;
constexpr size_t max_dots = 60;
constexpr size_t colours = 8;
// The plot's size and its margins, in the SVG's units.
constexpr double width = 440;
constexpr double height = 220;
constexpr double left = 52;
constexpr double top = 10;
constexpr double right = 18;
constexpr double bottom = 40;

/// An axis whose ticks are round numbers.
struct Axis {
  Axis(double least, double most) {
    const double span = most - least > 1e-9 * std::abs(most) ? most - least : std::max(std::abs(most), 1.0);
    const double power = std::pow(10, std::floor(std::log10(span / 6)));
    const double multiple = span / 6 / power;
    step = power * (multiple <= 1 ? 1 : multiple <= 2 ? 2 : multiple <= 5 ? 5 : 10);
    low = std::floor(least / step) * step;
    high = std::max(most, low + step);
  }

  double share(double value) const { return (value - low) / (high - low); }
  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= 8 && low + i * step <= high + step / 1000; ++i) values.push_back(low + i * step);
    return values;
  }
  std::string label(double value) const {
    if (std::abs(value) < step / 1000) return "0";  // Ticks that count up from below may miss it by a rounding error.
    return step >= 500 ? short_number(value) : fmt::format("{:g}", value);
  }

  double step;
  double low;
  double high;
};

std::pair<Axis, Axis> fit_axes(const std::vector<Curve>& curves, Range range) {
  double end = 0;
  double least = INFINITY;
  double most = 0;
  for (const Curve& curve : curves) {
    for (const Point& point : curve.points) {
      if (range == Range::settled && !curve.dots && point.x < 0.04 * curve.points.back().x) continue;
      end = std::max(end, point.x);
      least = std::min(least, point.y);
      most = std::max(most, point.y);
    }
  }
  if (range == Range::from_zero || least > most) least = std::min(least, 0.0);
  return {Axis(0, end), Axis(least, most + 0.05 * (most - least))};
}

/// Once the colours are used up, they come again with dashes.
std::string stroke(size_t index) {
  return fmt::format("fill='none' stroke='{}' stroke-width='1.8' stroke-linejoin='round' stroke-dasharray='{} {}'",
                     colour(index), 6, 3 * (index / colours));
}

std::string draw_axes(const Axis& x, const Axis& y, Along along) {
  std::string svg;
  for (const double tick : y.ticks()) {
    svg += fmt::format(
        "<path class='rule' d='M0 {0:.1f}h{1}'/><text x='-8' y='{0:.1f}' dy='4' text-anchor='end'>{2}</text>",
        height * (1 - y.share(tick)), width, y.label(tick));
  }
  for (const double tick : x.ticks()) {
    if (along == Along::steps && std::abs(tick - std::round(tick)) > 1e-6) continue;
    svg += fmt::format("<text x='{:.1f}' y='{}' text-anchor='middle'>{}</text>", width * x.share(tick), height + 18,
                       x.label(tick));
  }
  return svg + fmt::format("<text x='{}' y='{}' text-anchor='middle'>{}</text>\n", width / 2, height + 35,
                           along == Along::steps ? "step" : "seconds");
}

std::string draw_curve(const Curve& curve, size_t index, const Axis& x, const Axis& y) {
  std::string line;
  std::string dots;
  for (const Point& point : curve.points) {
    const double across = width * x.share(point.x);
    const double down = height * (1 - y.share(point.y));
    line += fmt::format("{:.1f},{:.1f} ", across, down);
    if (curve.points.size() > (curve.dots ? max_dots : 1)) continue;
    dots += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='3' fill='{}'><title>{:.5g} at {:.7g}</title></circle>",
                        across, down, colour(index), point.y, point.x);
  }
  // The inner <svg> cuts off what lies above the axis.
  return fmt::format("<svg width='{}' height='{}'><polyline {} points='{}'/></svg>{}\n", width, height + 1,
                     stroke(index), line, dots);
}

/// At most `max_points` points, each the mean of some neighbours. A mean that is not finite is left out.
std::vector<Point> downsample(const std::vector<Point>& points) {
  std::vector<Point> means;
  const size_t group = (points.size() + max_points - 1) / max_points;
  for (size_t first = 0; first < points.size(); first += group) {
    const size_t end = std::min(first + group, points.size());
    double sum = 0;
    for (size_t i = first; i < end; ++i) sum += points[i].y;
    const double middle = (points[first].x + points[end - 1].x) / 2;
    if (std::isfinite(sum)) means.push_back({middle, sum / static_cast<double>(end - first)});
  }
  return means;
}

}  // namespace

std::string escape(std::string_view text) {
  std::string escaped;
  for (const char c : harmless(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    escaped += is_markup ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return escaped;
}

std::string section(const std::string& heading, const std::string& note, const std::string& content_html) {
  return fmt::format("<section><h2>{}</h2><p class='note'>{}</p>\n{}</section>\n", escape(heading), escape(note),
                     content_html);
}

std::string notice(const std::string& text) { return "<p class='card notice'>" + escape(text) + "</p>\n"; }

std::string html_list(const std::vector<std::string>& items) {
  std::string html;
  for (const std::string& item : items) html += "<li>" + escape(item) + "</li>\n";
  return items.empty() ? "" : "<ul>" + html + "</ul>\n";
}

std::string html_table(const Rows& rows) {
  std::string html = "<div class='card scroll'><table>";
  for (size_t row = 0; row < rows.size(); ++row) {
    html += "<tr>";
    for (const std::string& cell : rows[row])
      html += fmt::format("<{0}>{1}</{0}>", row == 0 ? "th" : "td", escape(cell));
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

bool is_own_page(const std::filesystem::path& file) {
  if (std::error_code ignored; !is_regular_file(file, ignored)) return false;
  std::string opening(4096, '\0');
  std::ifstream(file, std::ios::binary).read(opening.data(), std::ssize(opening));
  return opening.starts_with("<!DOCTYPE html>") && opening.find(" - flashgrad</title>") != std::string::npos;
}

void write_html(const std::filesystem::path& file, const std::string& title, const std::string& subtitle,
                const std::string& body_html) {
  std::error_code ignored;
  if (file.has_parent_path()) create_directories(file.parent_path(), ignored);
  constexpr const char* page = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{0} - flashgrad</title><style>{1}</style></head>
<body><h1>{0}</h1><p class="note">{2}</p>
{3}</body></html>
)";
  replace_file(file, fmt::format(page, escape(title), style, escape(subtitle), body_html));
}

Curve step_curve(std::string label, const std::vector<Metric>& metrics, double Metric::*value) {
  std::vector<Point> points;
  points.reserve(metrics.size());
  for (const Metric& metric : metrics) points.push_back({static_cast<double>(metric.step), metric.*value});
  return {std::move(label), downsample(points)};
}

std::vector<Curve> aux_loss_curves(const std::vector<Metric>& metrics) {
  std::map<std::string, std::vector<Point>> by_name;
  for (const Metric& metric : metrics) {
    for (const auto& [name, loss] : metric.aux_losses)
      by_name[name].push_back({static_cast<double>(metric.step), loss});
  }
  std::vector<Curve> curves;
  curves.reserve(by_name.size());
  for (const auto& [name, points] : by_name) curves.push_back({name, downsample(points)});
  return curves;
}

Curve validation_curve(std::string label, const std::vector<Metric>& metrics, Along along) {
  Curve curve{.label = std::move(label), .dots = true};
  for (const Metric& metric : metrics) {
    const double loss = metric.val_loss.value_or(NAN);
    const double x = along == Along::steps ? static_cast<double>(metric.step) : metric.elapsed_s;
    if (std::isfinite(loss)) curve.points.push_back({x, loss});
  }
  return curve;
}

std::string colour(size_t style) { return fmt::format("var(--c{})", style % colours); }

std::string chart(const std::string& title, const std::vector<Curve>& curves, Range range, Along along) {
  const auto [x, y] = fit_axes(curves, range);
  std::string svg = draw_axes(x, y, along);
  std::string legend;
  for (size_t i = 0; i < curves.size(); ++i) {
    const size_t style = curves[i].style.value_or(i);
    svg += draw_curve(curves[i], style, x, y);
    if (curves[i].label.empty()) continue;
    legend += fmt::format("<span><svg><path d='M0 5h24' {}/></svg>{}</span>", stroke(style), escape(curves[i].label));
  }
  return fmt::format(
      "<figure class='card'><figcaption>{0}</figcaption><svg role='img' aria-label='{0}' "
      "viewBox='{1} {2} {3} {4}'>{5}</svg><div class='legend'>{6}</div></figure>\n",
      escape(title), -left, -top, left + width + right, top + height + bottom, svg, legend);
}

}  // namespace flashgrad::gpt::detail
