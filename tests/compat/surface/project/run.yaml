# A run with every kind of process, and every built-in workflow, operator and selector with all of its arguments.
name: live
dir: data
engine: {kind: sim, args: {replies: ["4"]}}
runners: {count: 1, calls: {echo: flow.py:echo}}
scheduler: {retries: 0}
scorers: {count: 1}
gateway: {port: 0}
training: {groups_per_step: 2}
workflow: {chat: chat, tools: tools, outside: outside, gated: flow.py:gated}
tools: [flow.py:echo]
reward: {by_sample: {use: flow.py:by_sample, where: scorer}}
eval: {tasks: {path: tasks.jsonl, name: test, n: 2}, at_end: false}
tasks:
  - {path: tasks.jsonl, name: a, n: 2, selector: sequential, workflow: chat}
  - path: tasks.jsonl
    name: b
    n: 2
    selector: shuffle
    workflow: tools
    workflow_args: {max_turns: 2, per_turn: true, only: [echo]}
  - {path: tasks.jsonl, name: c, n: 2, selector: random}
  - {path: tasks.jsonl, name: d, n: 2, selector: easy_to_hard, selector_args: {columns: [rate], descending: true}}
  - path: tasks.jsonl
    name: e
    n: 2
    selector: difficulty
    selector_args: {target: 0.4, pass_reward: 1, memory: 0.9, columns: [rate]}
  - {path: gated.jsonl, name: f, n: 2, workflow: gated}
pipeline:
  save_raw: true
  operators:
    - {use: invalid_reward, args: {drop: samples}}
    - {use: threshold, args: {at_least: 0, at_most: 1, drop: group}}
    - {use: zero_variance, args: {tolerance: 0.1}}
    - {use: pass_rate, args: {at_least: 1}}
    - {use: shape, args: {key: response_tokens, weight: 0.01, how: subtract}}
    - mask_truncated
    - {use: dr_grpo, args: {per_turn: true}}
    - {use: rloo, args: {per_turn: true}}
  advantage: {use: grpo, args: {per_turn: true}}
