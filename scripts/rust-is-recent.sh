#!/usr/bin/env bash
# Succeeds if the cargo on PATH can build bridge/.
oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "$0")/../bridge/Cargo.toml")
found=$(cargo --version 2>/dev/null | cut -d' ' -f2)
[[ -n $found ]] && printf '%s\n' "$oldest" "$found" | sort --check=quiet --version-sort
