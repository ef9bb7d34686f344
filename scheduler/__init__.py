"""The scheduler, which decides which runner runs which samples, and keeps the runners and engines alive.

- `service.py` is the process. It stands by until it holds the leader lock, and then runs a `Leader`.
- `leader.py` is the main loop: admit tasks from Redis, assign them, record the leases, send them out.
- `assigner.py` decides which slice of a task goes to which runner, with no I/O.
- `retries.py` has the rules for one slice: timeout, backoff, quarantine and dead-lettering.
- `dispatcher.py` sends runners their leases and engines, and revokes the leases of a lost runner.
- `actor_manager.py` starts, adopts, watches and replaces the actors.
- `weight_sync.py` brings each engine to the published weights.
- `calls.py` relays `run.call_runners` to every runner.

The scheduler has no durable state of its own: a new leader rebuilds all of it from Redis and from the live actors.
"""
