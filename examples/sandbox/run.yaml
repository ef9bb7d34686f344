# rollstream run examples/sandbox/run.yaml
# This model runs anywhere and seldom calls a tool. For one that does: --fresh engine.model=Qwen/Qwen2.5-1.5B-Instruct
# To see an episode resume, `kill -9` a runner. `rollstream status examples/sandbox/run.yaml --json` has their pids.
name: sandbox
tasks: {path: tasks.jsonl, n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 96}
workflow: sandbox.py:solve
episode_cleanup: sandbox.py:remove
