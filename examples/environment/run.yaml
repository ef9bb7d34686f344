# rollstream run examples/environment/run.yaml
# For a TextArena game instead, `pip install 'rollstream[textarena]'` and add:
#   name=textarena 'environment={use: textarena, args: {env_id: GuessTheNumber-v0}}'
name: environment
tasks: {path: "seeds:2", n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 24}
workflow: env
environment: {use: "guess.py:Guess", args: {high: 10}, max_turns: 5}
