# Paths are relative to this file. Override any key on the command line: rollstream run run.yaml tasks.n=8
name: starter  # Its data goes to runs/NAME, and it resumes from there. For a fresh run, change the name.
tasks: {path: tasks.jsonl, n: 4}
engine: {kind: auto, model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 96, temperature: 0.7}
workflow: chat
reward: math
runners: {count: 1, slots: 32}
