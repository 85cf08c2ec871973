#pragma once

#include "../platform.h"

namespace flashgrad::detail::cuda {

/// A rasterisation order for a grid of jobs: down a band of rows, and then across. Jobs that run at the same time then
/// lie in few rows and few columns, and what they share stays in the L2 cache. The first band is the short one.
struct Bands {
  unsigned rows, columns, height;

  struct Place {
    unsigned row, column;
  };

  FG_PORTABLE unsigned jobs() const { return rows * columns; }

  FG_DEVICE Place operator[](unsigned job) const {
    const unsigned short_height = rows % height;
    if (job < short_height * columns) return {job % short_height, job / short_height};
    job -= short_height * columns;
    return {short_height + job / (height * columns) * height + job % height, job / height % columns};
  }
};

}  // namespace flashgrad::detail::cuda
