// Whether two runs' validation losses measure the same thing, and whether they are the same training.
#pragma once

#include "groups.h"

namespace flashgrad::gpt::detail {

bool have_same_tokens(const Tokenizer& a, const Tokenizer& b);
/// Whether both started from the same weights, or both from none.
bool have_same_source(const StoredRun& run, const StoredRun& other);

/// Empty, or what keeps two runs' losses from being set against each other, as in "texts". Where a text's digest is
/// missing, its length and its vocabulary stand in for that.
std::string difference_in_data(const StoredRun& run, const StoredRun& other);

/// For runs on the same data: whether they were evaluated on the same windows, or else each on all of the validation
/// text or on as large a sample as a run takes by default.
bool have_like_windows(const StoredRun& run, const StoredRun& other);

/// For runs of one seed: whether the settings in which they differ made no difference to the training.
bool trained_alike(const StoredRun& run, const StoredRun& other);

}  // namespace flashgrad::gpt::detail
