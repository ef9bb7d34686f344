# rollstream up examples/outside_agent/run.yaml    # stays up until Ctrl-C
# python examples/outside_agent/agent.py           # in another terminal, after: pip install openai
name: outside-agent
tasks: {path: ../calculator/tasks.jsonl, n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 48}
workflow: outside
gateway: {port: 8010}
