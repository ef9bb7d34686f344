name: dead
dir: data
engine: {kind: sim, args: {replies: ["4", "5"]}}
runners: {count: 1}
scheduler: {retries: 0}
workflow: flow.py:solve
reward: {graded: {use: flow.py:grade, where: scorer, retries: 0, args: {bonus: 0.5}}}
scorers: {count: 1}
tasks: {path: tasks.jsonl, n: 2}
pipeline: {archive_every: 3600}
