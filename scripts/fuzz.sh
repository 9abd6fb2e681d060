#!/usr/bin/env bash
# usage: fuzz.sh BUILD_FOLDER SECONDS NAME...
# Runs each NAME_fuzzer. Its corpus, and any input that broke it, stay in the build folder.
set -euo pipefail
readonly build=$1 seconds=$2
shift 2

for name in "$@"; do
  options=(-max_total_time="$seconds" -timeout=10 -artifact_prefix="$build/$name-" -verbosity=0 -print_final_stats=1)
  # Or inputs grow so slowly that a short run never reaches the size of a real header or request.
  options+=(-len_control=0)
  if [[ -f tests/fuzz/$name.dict ]]; then options+=(-dict="tests/fuzz/$name.dict"); fi
  mkdir -p "$build/corpus/$name"
  echo "Fuzzing $name for $seconds s"
  "$build/${name}_fuzzer" "${options[@]}" "$build/corpus/$name"
done
