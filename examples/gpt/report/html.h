// The parts that the report and the comparison are built from. Arguments are plain text unless their names say HTML.
#pragma once

#include "../store/metrics.h"
#include "plain_text.h"

namespace flashgrad::gpt::detail {

/// Text that stays text, in an element or in a quoted attribute.
std::string escape(std::string_view text);

std::string section(const std::string& heading, const std::string& note, const std::string& content_html);
std::string notice(const std::string& text);
std::string html_list(const std::vector<std::string>& items);
/// The first row holds the headings.
std::string html_table(const Rows& rows);

/// Whether `write_html` wrote this file.
bool is_own_page(const std::filesystem::path& file);
/// Replaces `file` atomically. The page forbids the browser to load anything or to run any script.
void write_html(const std::filesystem::path& file, const std::string& title, const std::string& subtitle,
                const std::string& body_html);

struct Point {
  double x;
  double y;
};

struct Curve {
  std::string label;  ///< for the legend, if there is one
  std::vector<Point> points;
  bool dots = false;
  std::optional<size_t> style;  ///< which colour; by default, the curve's own index
};

enum class Along : unsigned char { steps, seconds };

/// A value of every step. On a long run, each point is the mean of several steps, so that the page stays small.
Curve step_curve(std::string label, const std::vector<Metric>& metrics, double Metric::*value);
/// One for each name, over the steps that have it.
std::vector<Curve> aux_loss_curves(const std::vector<Metric>& metrics);
Curve validation_curve(std::string label, const std::vector<Metric>& metrics, Along along = Along::steps);

enum class Range : unsigned char {
  /// Includes 0.
  from_zero,
  /// Leaves out the first steps, where a loss is so high that it would flatten the rest.
  settled,
};

/// As CSS.
std::string colour(size_t style);
std::string chart(const std::string& title, const std::vector<Curve>& curves, Range range, Along along = Along::steps);

}  // namespace flashgrad::gpt::detail
