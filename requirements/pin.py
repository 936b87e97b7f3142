"""Writes the pins of each kind of installation, from the versions in the current environment."""

from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

EXPORT_ONLY = {"torch", "peft", "onnxscript"}


def pins(extra, without):
    found, seen, unvisited = {}, set(), [("tokenmill", extra)]
    while unvisited:
        name, extra = unvisited.pop()
        if name in without or (name, extra) in seen:
            continue
        seen.add((name, extra))
        package = distribution(name)
        found[name] = package.version.partition("+")[0]
        for needed in map(Requirement, package.requires or []):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                unvisited += [(canonicalize_name(needed.name), extra) for extra in ("", *needed.extras)]
    return "".join(f"{name}=={version}\n" for name, version in sorted(found.items()) if name != "tokenmill")


for kind, extra, without in (("slim", "", EXPORT_ONLY), ("full", "", ()), ("dev", "dev", ())):
    Path(__file__).with_name(f"{kind}.txt").write_text("# Written by `make pins`.\n" + pins(extra, without))
