#include "chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "../util/strings.h"
#include "html.h"

namespace flashgrad::gpt::detail {

namespace {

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
  std::string label(double value) const { return step >= 500 ? short_number(value) : fmt::format("{:g}", value); }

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
  if (range == Range::from_zero || least > most) least = 0;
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

}  // namespace

Curve step_curve(std::string label, const std::vector<Metric>& metrics, double Metric::*value) {
  Curve curve{std::move(label)};
  const size_t group = (metrics.size() + max_points - 1) / max_points;
  for (size_t first = 0; first < metrics.size(); first += group) {
    const size_t end = std::min(first + group, metrics.size());
    double sum = 0;
    for (size_t i = first; i < end; ++i) sum += metrics[i].*value;
    const double middle = static_cast<double>(metrics[first].step + metrics[end - 1].step) / 2;
    if (std::isfinite(sum)) curve.points.push_back({middle, sum / static_cast<double>(end - first)});
  }
  return curve;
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
