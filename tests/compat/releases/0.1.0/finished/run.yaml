name: finished
dir: data
seed: 7
engine: {kind: sim, args: {replies: ["4", "5"]}}
runners: {count: 1}
reward: math
stages:
  - {name: first, tasks: {path: tasks.jsonl, n: 2, limit: 2, selector: shuffle, system: Add.}}
  - {name: second, tasks: {path: tasks.jsonl, n: 2, batch_size: 1, selector: difficulty}, sampling: {max_tokens: 4}}
eval: {tasks: {path: tasks.jsonl, name: test, n: 2, limit: 2}}
pipeline: {save_raw: true, operators: [pass_rate]}
