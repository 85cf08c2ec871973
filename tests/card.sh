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

some=(--emulated --out "$work/emulated" --only 'recurrent|memory|lora MODEL,|memcheck fusion')
card 3 '0 passed, 0 failed, 4 to go' "${some[@]}" --minutes 0
card 0 'recurrent, alone: passed' "${some[@]}" --only recurrent
card 0 '2 passed, 0 failed, 0 to go' "${some[@]}"
if grep recurrent "$work/printed"; then echo "a finished check ran again" && exit 1; fi
reports emulated 'card: EMULATED'
reports emulated 'memcheck fusion | left out'
reports emulated 'lora MODEL, alone | left out: no --model'
reports emulated '^    .*peak_mib'
card 1 'no check' "${some[@]}" --only nothing
card 1 'no check' "${some[@]}" --only '^card$' --minutes 0
card 2 'at least 1' "${some[@]}" --jobs 0

card 0 '3 passed, 0 failed' --emulated --out "$work/model" --only 'MODEL' \
  --model "$(dirname "$0")/fixtures/chat/model"
reports model 'items "chat"'
reports model top_p_tokens_per_s

# Each choice of --items, as its error lists them, has a text to be timed on. `lora` has taken the chats.
choices=$("$build/bin/flashgrad-gpt" train --data none --items '?' --out "$work/run" 2>&1 | tr -d '\n ' || true)
read -ra settings <<<"$(sed -E 's/.*oneof(.*)\|chat,not.*/|\1/; s/:[^|]*//g; s/\|/ items=/g' <<<"$choices")"
"$build/bin/flashgrad-bench" settings "${settings[@]}" --device cpu --preset tiny-fast --batch 1 --steps 1 >"$work/printed"
grep -q items=pairs "$work/printed"

# The shards of a test program: one may be empty, but none may fail, and its words must reach the report.
mkdir "$work/sharded"
cat >"$work/sharded/CTestTestfile.cmake" <<END
add_test(some-emulated "$work/sharded/test-some")
set_tests_properties(some-emulated PROPERTIES LABELS emulated ENVIRONMENT "FROM_CTEST=1")
END
# shards STATUS TEXT SCRIPT FLAGS... : as `card`, with that shell script as the test program.
shards() {
  printf '#!/bin/sh\n%s\n' "$3" >"$work/sharded/test-some" && chmod +x "$work/sharded/test-some"
  rm -rf "$work/shards"
  card "$1" "$2" --emulated --build "$work/sharded" --out "$work/shards" --only '^some' --jobs 3 "${@:4}"
}
shards 0 '1 passed' '[ "$FROM_CTEST/$GTEST_TOTAL_SHARDS/$GTEST_SHARD_INDEX" = 1/3/2 ] || exit 77'
shards 1 '1 failed' '[ "$GTEST_SHARD_INDEX" = 0 ] && echo broken && exit 1; seq 10000'
reports shards broken
shards 3 '1 to go' '[ "$GTEST_SHARD_INDEX" = 0 ] || sleep 100' --minutes 0.02
rm "$work/sharded/test-some"
card 1 '1 failed' --emulated --build "$work/sharded" --out "$work/missing" --only '^some'
reports missing test-some

export PATH=$work:$PATH CUDA_VISIBLE_DEVICES=
nvidia_smi 'exit 9'
card 1 'finds no GPU' --out "$work/none"
nvidia_smi 'echo "Some GPU, 1.2"'
card 1 'another GPU' --out "$work/emulated"
# The tests skip themselves on a GPU that cannot be used, which must not pass for success.
card 1 '0 passed, 1 failed' --out "$work/unusable" --only '^kernels-gpu'
reports unusable 'driver: 1.2'
card 0 '0 passed, 0 failed' --out "$work/unusable" --only 'beside its peer'
reports unusable 'recurrent, beside its peer | left out: Py'
