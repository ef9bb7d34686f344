# rollstream up examples/outside_agent/run.yaml, and beside it: python examples/outside_agent/agent.py
name: outside-agent
tasks: {path: ../calculator/tasks.jsonl, n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 48}
workflow: outside
gateway: {port: 8010}
