name: training
dir: data
engine: {kind: sim, args: {replies: ["4", "5"]}}
runners: {count: 1}
# One sample to a lease, so that a task can be stored with one of its two samples committed.
scheduler: {slice_size: 1}
workflow: {answer: chat, solve: flow.py:solve}
reward: {graded: flow.py:grade}
tasks:
  path: tasks.jsonl
  n: 2
  batch_size: 4
  workflow: solve
  reward: graded
  reward_args: {bonus: 0.5}
  sampling: {temperature: 0.5}
training: {groups_per_step: 2, max_staleness: 3}
# Only the reader's state_dict writes the archive, so that later steps are in Redis alone.
pipeline: {archive_every: 3600}
