# What Compose runs unless PROJECT names your own folder. `sim` needs no model; compose.gpu.yaml switches to vLLM.
name: example
tasks: {path: tasks.jsonl, n: 4}
engine: {kind: sim, model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 48}
reward: math
