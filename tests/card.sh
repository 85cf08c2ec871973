#!/usr/bin/env bash
# bench/card.py on the emulator, and beside a made-up nvidia-smi. Takes Python, the script and the build folder.
set -euo pipefail
python=$1 script=$2 build=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# card STATUS TEXT FLAGS... : it ends with that status, and prints that text.
card() {
  local status=0
  "$python" "$script" --build "$build" "${@:3}" >"$work/printed" 2>&1 || status=$?
  [ $status = "$1" ] && grep -q "$2" "$work/printed" && return
  echo "wanted status $1 and '$2' from ${*:3}, but got $status:" && cat "$work/printed" && exit 1
}
reports() { grep -q "$2" "$work/$1/report.md" || { echo "no '$2' in:" && cat "$work/$1/report.md" && exit 1; }; }
nvidia_smi() { printf '#!/bin/sh\n%s\n' "$1" >"$work/nvidia-smi" && chmod +x "$work/nvidia-smi"; }

some=(--emulated --out "$work/emulated" --only 'recurrent|memory|lora|memcheck ops')
card 3 '0 passed, 0 failed, 4 to go' "${some[@]}" --minutes 0
card 0 'recurrent, alone: passed' "${some[@]}" --only recurrent
card 0 '2 passed, 0 failed, 0 to go' "${some[@]}"
if grep recurrent "$work/printed"; then echo "a finished check ran again" && exit 1; fi
reports emulated 'card: EMULATED'
reports emulated 'memcheck ops | left out'
reports emulated 'lora MODEL, alone | left out: no --model'
reports emulated '^    .*peak_mib'
card 1 'no check' "${some[@]}" --only nothing
card 1 'no check' "${some[@]}" --only '^card$' --minutes 0

export PATH=$work:$PATH CUDA_VISIBLE_DEVICES=
nvidia_smi 'exit 9'
card 1 'finds no GPU' --out "$work/none"
nvidia_smi 'echo "Some GPU, 1.2"'
card 1 'another GPU' --out "$work/emulated"
# The tests skip themselves on a GPU that cannot be used, which must not pass for success.
card 1 '0 passed, 1 failed' --out "$work/unusable" --only '^kernels-gpu'
reports unusable 'driver: 1.2'
