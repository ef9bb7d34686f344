# rollstream debug examples/self_check/run.yaml
name: self-check
tasks: {path: ../calculator/tasks.jsonl, n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 48}
workflow: workflow.py:solve
