#include "../backend/backend.h"
#include "parallel.h"
#include "patches.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
void map_as(const MapArgs& args) {
  std::array<View, 4> views = {args.out, args.inputs[0], args.inputs[1], args.inputs[2]};
  coalesce(views);
  const Patches patches(views);
  const View& out = views[0];

  parallel_for(patches.count(), patches.largest(), [&](int64_t begin, int64_t end) {
    alignas(64) T scratch[4][patch_size];
    for (int i = 1; i < 4; ++i) {
      if (!views[i]) std::fill_n(scratch[i], patches.largest(), args.constants[i - 1].as<T>());
    }
    for (int64_t item = begin; item < end; ++item) {
      const Patch patch = patches[item];
      const auto input = [&](int i) -> const T* { return views[i] ? patch.read(views[i], scratch[i]) : scratch[i]; };
      T* result = patch.target(out, scratch[0]);
      if (args.formula == Formula::copy) {
        patch.write(out, views[1] ? patch.read(views[1], result) : scratch[1]);
      } else {
        apply_formula(args.formula, patch.count(), result, input(1), input(2), input(3));
        patch.write(out, result);
      }
    }
  });
}

/// Whether it can compute in uint8, which spares widening masks and bytes to int64.
bool fits_bytes(const MapArgs& args) {
  const auto is_byte = [](Number number) { return number.as<double>() == 0 || number.as<double>() == 1; };
  const bool cannot_overflow = args.formula == Formula::copy || gives_truth(args.formula);
  return args.compute == int64 && cannot_overflow && std::ranges::all_of(args.constants, is_byte) &&
         std::ranges::all_of(args.inputs, [](const View& in) { return !in || element_size(in.dtype) == 1; });
}

/// A mask's bytes are 0 or 1, so they can be read, and written by a comparison, in place as uint8.
MapArgs with_masks_as_bytes(MapArgs args) {
  for (View& input : args.inputs) input.dtype = uint8;
  if (args.out.dtype == boolean && gives_truth(args.formula)) args.out.dtype = uint8;
  return args;
}

}  // namespace

void CpuBackend::map(const MapArgs& args) {
  if (args.out.numel() == 0) return;
  if (fits_bytes(args)) return map_as<uint8_t>(with_masks_as_bytes(args));
  with_wide_type(args.compute, [&]<class T>(T) { map_as<T>(args); });
}

void CpuBackend::rescale(const RescaleArgs& args) {
  double scratch = 0;
  const double by = *read_row(args.factor, 0, 1, 1, &scratch);
  if (by != 1) map({Formula::mul, args.factor.dtype, args.values, {args.values}, {0, by}});
}

}  // namespace flashgrad::detail::cpu
