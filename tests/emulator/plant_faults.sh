#!/usr/bin/env bash
# Plants faults in the library's kernels, one at a time and in a copy of the tree, and checks that each fails an
# emulated test that passes without it. With --check, it only checks that each fault can still be planted.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
copy=$root/build/planted

# It rebuilds for each fault, so only --check is part of the tests. This is how the faults show:
#
#   dropped barrier, simple kernel    NaN
#   dropped barrier, Hopper           an error of 0.085, where 0.0021 is allowed
#   dropped wait for cp.async         NaN
#   dropped wait for TMA              "the block ends with a load that nobody has waited for"
#   causal mask off by one            a wrong log-sum-exp
#   wrong swizzle                     an error of 0.25, where 0.0016 is allowed
#   write past the end of a tensor    "wrote past the end of an allocation of 4100 bytes"

# Calls its argument with each fault: a name, a file under kernels/cuda, a sed script, and the tests to run.
each_fault() {
  "$1" "dropped barrier, simple kernel" attention/simple_forward.h \
    '/sync_block();.*F2/d' '*cuda_simple_float32_length_129'
  "$1" "dropped barrier, Hopper" attention/hopper_backward.h \
    '/sync_consumer(consumer);.*is whole/d' '*cuda_hopper_length_129'
  "$1" "dropped wait for cp.async" attention/tensor_core_forward.h \
    '0,/Cores::await_copies();/s///' '*cuda_tensor_core_length_129'
  "$1" "dropped wait for TMA" attention/hopper_forward.h \
    '/shared.k_channel.await(iter + 1);/d' '*cuda_hopper_length_129'
  "$1" "causal mask off by one" attention/head.h \
    's/smaller(row + p.reach,/smaller(row + p.reach + 1,/' '*cuda_*_length_31'
  "$1" "wrong swizzle" hopper/tile.h \
    's/chunk ^ lane % 8/chunk ^ lane % 4/' '*cuda_hopper_length_129'
  "$1" "write past the end of a tensor" attention/strip.h \
    's/row < p.queries && lane_index/row <= p.queries \&\& lane_index/' '*cuda_tensor_core_length_1025'
}

check_plantable() {
  if sed "$3" "$root/kernels/cuda/$2" | cmp -s - "$root/kernels/cuda/$2"; then
    echo "$1: '$3' no longer changes kernels/cuda/$2" >&2
    exit 1
  fi
}

build() { cmake --build "$copy/build" --target "$@" >"$copy/build.log" || { cat "$copy/build.log" && exit 1; }; }

run_tests() {
  FLASHGRAD_EMULATED=1 LD_LIBRARY_PATH=$copy/build/emulated FLASHGRAD_CACHE_DIR=$copy/build/cache \
    "$copy/build/tests/test-attention" --gtest_brief=1 --gtest_filter="$1" >"$copy/test.log" 2>&1
}

check_passes() { run_tests "$4" || { echo "$4 fails with no fault planted" && cat "$copy/test.log" && exit 1; }; }

missed=0
plant() {
  sed "$3" "$root/kernels/cuda/$2" >"$copy/kernels/cuda/$2"
  build flashgrad_emulated
  if run_tests "$4"; then
    echo "MISSED  $1"
    missed=1
  else
    echo "caught  $1: $(grep -m1 -oE 'emulator: [^"]*|actual: .*|element .*' "$copy/test.log" || true)"
  fi
  cp "$root/kernels/cuda/$2" "$copy/kernels/cuda/$2"
}

each_fault check_plantable
if [[ ${1:-} == --check ]]; then exit 0; fi

rm -rf "$copy"
mkdir -p "$copy"
git -C "$root" ls-files -z | tar -c -C "$root" --null -T - | tar -x -C "$copy"
cmake -S "$copy" -B "$copy/build" -G Ninja -DFLASHGRAD_CUDA=OFF "$@" >/dev/null
build flashgrad_emulated test-attention
each_fault check_passes
each_fault plant
exit $missed
