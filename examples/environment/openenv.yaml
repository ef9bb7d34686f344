# pip install 'rollstream[openenv]'
# uvicorn --app-dir examples/environment server:app --host 127.0.0.1 --port 8123 &
# rollstream run examples/environment/openenv.yaml
name: openenv
tasks: {path: "seeds:2", n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 24}
workflow: env
environment:
  use: openenv
  args: {base_url: "http://127.0.0.1:8123"}
  action: text
  observation: hint
  max_turns: 5
