# rollstream run examples/code_task/run.yaml
# This runs what the model writes, as you, on this machine. docs/rewards.md says what is and is not isolated.
name: code_task
tasks:
  path: tasks.jsonl
  n: 4
  template: "{prompt} Answer with one Python code block."
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 96, temperature: 0.7}
reward:
  - {use: code, args: {partial: true, seconds: 2}}
  - {use: length, weight: 0.1}
pipeline:
  operators: [mask_truncated]
