#include "interval_chart.h"

#include <fmt/format.h>

#include "chart.h"
#include "html.h"

namespace flashgrad::gpt::detail {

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

}  // namespace flashgrad::gpt::detail
