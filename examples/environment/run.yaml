# rollstream run examples/environment/run.yaml
# A TextArena game instead, with `pip install 'rollstream[textarena]'`:
#   'environment={use: textarena, args: {env_id: GuessTheNumber-v0}}'
name: environment
tasks: {path: "seeds:2", n: 2}
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 24}
workflow: env
environment: {use: "guess.py:Guess", args: {high: 10}, max_turns: 5}
