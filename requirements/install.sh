#!/bin/sh
# Usage: install.sh PIP PINS TORCH_INDEX
# Installs a file of pins. torch comes first, as the CPU build if TORCH_INDEX can be reached.
set -eu
if torch=$(grep '^torch==' "$2"); then
    [ -n "$3" ] && "$1" install -q --no-deps --retries 0 --timeout 15 --index-url "$3" "$torch" || "$1" install -q "$torch"
fi
"$1" install -q --no-deps -r "$2"
