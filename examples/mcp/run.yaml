# pip install 'rollstream[mcp]' && rollstream run examples/mcp/run.yaml
# This model runs anywhere and seldom calls a tool. For one that does: --fresh engine.model=Qwen/Qwen2.5-1.5B-Instruct
name: mcp
tasks: {path: tasks.jsonl, n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 96}
workflow: tools
mcp_servers:
  shop: {command: python, args: [shop.py]}
cluster: {files: [shop.py]}
reward: math
