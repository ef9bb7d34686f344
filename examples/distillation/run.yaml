# On-policy distillation: the student writes, and the teacher scores each of its tokens. README.md has the commands.
name: distillation
tasks: {path: tasks.jsonl, n: 2}
steps: 20
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct, gpus: 0}
models:
  # It must have the student's tokenizer.
  teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct, gpus: 0}
sampling: {max_tokens: 32, temperature: 1.0}  # Most replies are cut, and a warning says so. Their tokens still teach.
# There is no reward, and so there are no advantages.
pipeline:
  operators: [{use: teacher, args: {top_logprobs: 16}}]
  advantage: null
  timeout: 600  # A group's wait for the teacher counts.
runners: {count: 1, slots: 64}
training: {groups_per_step: 4, max_staleness: 0}
