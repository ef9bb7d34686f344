"""The code inside a runner: the actor that turns leases into commits. It runs many workflows and holds no model.

A `Runner` has an `Attempt` for each lease, and an attempt has a `Sample` for each run of the workflow. The `Executor`
holds the user's code, and calls a workflow through one of `adapters.py`.
"""
