"""Steps an hour of examples/trl, under plain TRL and through a run: python -m benchmarks.trl_steps [STEPS]."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "trl" / "train.py"


def measure(steps: int, max_staleness: int | None) -> dict[str, float]:
    """Train in a new folder. With no `max_staleness`, the script runs under plain TRL."""
    script = EXAMPLE.read_text()
    if max_staleness is None:
        script = script.replace("rollstream.integrations.trl import", "trl import").replace(', run="run.yaml"', "")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        Path(folder, "run.yaml").write_text(json.dumps({"training": {"max_staleness": max_staleness}}))
        command = [sys.executable, "train.py", "--output_dir=out", f"--max_steps={steps}", "--save_strategy=no"]
        environment, began = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, time.monotonic()
        subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)
        seconds = time.monotonic() - began
        *entries, summary = json.loads(Path(folder, "out", "trainer_state.json").read_text())["log_history"]
    return {
        "steps_an_hour": 3600 * steps / summary["train_runtime"],
        "seconds_outside_training": seconds - summary["train_runtime"],
        "completion_tokens": sum(entry["completions/mean_length"] for entry in entries) / steps,
        "first_reward": entries[0]["reward"],
        "last_reward": entries[-1]["reward"],
    }


if __name__ == "__main__":
    for max_staleness in (None, 0, 1):
        figures = measure(int(sys.argv[1]) if sys.argv[1:] else 10, max_staleness)
        name = "plain TRL" if max_staleness is None else f"max_staleness: {max_staleness}"
        print(name, json.dumps({key: round(value, 2) for key, value in figures.items()}), flush=True)
