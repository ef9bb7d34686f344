"""The least that reads a run: python consume.py run.yaml. It is not the trainer, so it holds nothing back."""

import sys

import rollstream as rs

with rs.connect(sys.argv[1], timeout=120) as run:
    reader = run.reader("watcher")
    reader.load_state_dict(None)  # Without this, it would go on after the last group that it has ever printed.
    for group in reader.groups():
        print(ascii(group.task.messages[-1]["content"]), [(e.response, e.reward) for e in group.experiences])
