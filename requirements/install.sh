#!/bin/sh
# Usage: install.sh PIP PINS TORCH_INDEX
# Installs a file of pins. torch comes first, with whatever its build needs, from TORCH_INDEX unless that is empty.
set -eu
if torch=$(grep '^torch==' "$2"); then
    "$1" install -q ${3:+--index-url "$3"} "$torch"
fi
"$1" install -q --no-deps -r "$2"
