"""`store/keys.py` lists the keys that are in use, and no others."""

import re
from pathlib import Path

import rollstream.store
from rollstream.store.keys import Key


def test_the_schema_and_the_store_name_the_same_keys():
    folder = Path(rollstream.store.__file__).parent
    source = "".join(
        path.read_text() for kind in ("py", "lua") for path in folder.rglob(f"*.{kind}") if path.name != "keys.py"
    )
    used = {name.lower() for name in re.findall(r"\b(?:K|Key)\.(\w+)", source)} - {"name"}
    assert used == set(Key)
