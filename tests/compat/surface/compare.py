"""The comparison of a release's snapshot with the present surface.

Both are trees. A map may gain keys, a list is a set that may gain members, and any other value must stay as it is.
"""

REQUIRED = "required"
"""The value of an argument, flag or config key that has no default."""


def breaks(old, new, place=""):
    """One line for each thing that worked with `old` and would not with `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key in old:
            found += breaks(old[key], new[key], f"{place}{key}: ") if key in new else [f"{place}{key}: is gone"]
        return found + [f"{place}{key}: is new and required" for key in new if key not in old and new[key] == REQUIRED]
    if isinstance(old, list) and isinstance(new, list):
        return [f"{place}{member}: is gone" for member in old if member not in new]
    return [] if old in (new, REQUIRED) else [f"{place}was {old!r} and is now {new!r}"]


def key_paths(*values):
    """The dotted path of every key in JSON values, at any depth, with `[]` for the items of a list."""
    return sorted({path.removeprefix(".") for value in values for path in _paths(value, "")})


def _paths(value, place):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{place}.{key}"
            yield from _paths(inner, f"{place}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{place}[]")
