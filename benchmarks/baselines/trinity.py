"""Trinity-RFT's own coordinator, scheduler, runners, pipeline, queue and reader, with a workflow that does no work.

`default` keeps its copy of every experience in SQLite, and runs 1/4 of `--tasks`; `memory` turns that copy off.
No model runs, so vLLM is replaced by empty modules. The first use installs Trinity-RFT in an environment of its own
(with uv if that is on PATH); set PIP_FIND_LINKS to where PyTorch's CPU build is, to spare the download of CUDA.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import baselines
from benchmarks.baselines import PROMPT_TOKENS, QUESTION, RESPONSE_TOKENS, ROOT, SAMPLES, VOCABULARY, Meter

REQUIREMENTS = ["trinity-rft==0.6.0", "torch==2.13.0", "ray==2.61.0", "pyarrow<25", "greenlet", "httpx", "psutil"]
"""The packages of Trinity-RFT's environment. It needs NumPy 1, with which the latest pyarrow cannot be imported."""
VLLM_MODULES = ["vllm", "vllm/config", "vllm/inputs", "vllm/entrypoints", "vllm/entrypoints/chat_utils"]
EMPTY_MODULE = """
def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return object
"""
INSIDE = "ROLLSTREAM_TRINITY_BASELINE"
"""The environment variable that marks the processes in Trinity-RFT's environment. Its value is the scratch folder."""
BATCH, OPEN_BATCHES, NAMESPACE = 64, 2, "baseline"

# Ray sends top-level classes by name. Sending a copy with each task would count against Trinity-RFT.
if INSIDE in os.environ:
    import ray
    import torch
    from trinity.buffer import get_buffer_reader
    from trinity.common.config import Config, ExperienceBufferConfig
    from trinity.common.experience import EID, Experience
    from trinity.common.models.model import InferenceModel
    from trinity.common.workflows import Task, Workflow
    from trinity.explorer.rollout_coordinator import RolloutCoordinator

    IDS = torch.randint(VOCABULARY, (PROMPT_TOKENS + RESPONSE_TOKENS,), dtype=torch.int32)
    LOGPROBS = torch.rand(RESPONSE_TOKENS).log()

    class NoWork(Workflow):  # type: ignore[misc]
        """A workflow that returns fixed tensors, and takes every fast path that Trinity-RFT offers."""

        is_async = can_reset = can_repeat = True

        def reset(self, task: Task) -> None:
            self.task = task

        def set_repeat_times(self, repeat_times: int, run_id_base: int) -> None:
            self._runs = range(run_id_base, run_id_base + repeat_times)

        async def run_async(self) -> list[Experience]:
            # The tensors are cloned, since pickle would otherwise store one tensor for all the samples.
            return [
                Experience(
                    eid=EID(run=run),
                    prompt_length=PROMPT_TOKENS,
                    tokens=IDS.clone(),
                    logprobs=LOGPROBS.clone(),
                    reward=float(run % 2),
                )
                for run in self._runs
            ]

    class NoModel(InferenceModel):  # type: ignore[misc]
        """A stand-in for the inference model, always at version 0."""

        def get_model_version(self) -> int:
            return 0

        async def sync_model_weights(self, *_: Any, **__: Any) -> int:
            return 0

    class Coordinator(RolloutCoordinator):  # type: ignore[misc]
        """Trinity-RFT's coordinator, with a switch for its SQLite copy."""

        async def stop_saving_input(self) -> None:
            """Switch to the state that `save_input: false` gives, without a second start-up."""
            assert self.experience_pipeline.input_store, "the default no longer saves its input"
            self.experience_pipeline.input_store = None


def configure(folder: Path, runners: int) -> Any:
    config = Config(name="baseline", checkpoint_root_dir=str(folder), ray_namespace=NAMESPACE)
    config.checkpoint_job_dir = config.get_checkpoint_job_dir()
    buffers = Path(config.checkpoint_job_dir, "buffer")
    buffers.mkdir(parents=True)
    config.buffer.batch_size = BATCH
    config.buffer.trainer_input.experience_buffer = ExperienceBufferConfig(
        name="experiences",
        schema_type="experience",
        path=str(buffers / "experiences.jsonl"),
        batch_size=BATCH * SAMPLES,
        max_read_timeout=300,
        ray_namespace=NAMESPACE,
    )
    config.explorer.runner_per_model = runners
    config.explorer.rollout_model.model_path, config.explorer.rollout_model.ray_namespace = "none", NAMESPACE
    return config


async def run_tasks(coordinator: Any, reader: Any, first_batch: int, tasks: int) -> None:
    """Submit and read `tasks` tasks. Each batch runs while the one before goes through the pipeline."""
    batches = {first_batch + start: min(BATCH, tasks - start) for start in range(0, tasks, BATCH)}
    open_batches, submitted = asyncio.Semaphore(OPEN_BATCHES), asyncio.Queue[int]()

    async def submit() -> None:
        for batch, size in batches.items():
            await open_batches.acquire()
            work = [Task(workflow=NoWork, repeat_times=SAMPLES, raw_task={"prompt": QUESTION}) for _ in range(size)]
            await coordinator.submit_batch.remote(batch_id=batch, batch_type="train", tasks=work)
            submitted.put_nowait(batch)

    async def finalize() -> None:
        for _ in batches:
            await coordinator.finalize_train_batch.remote(await submitted.get())
            open_batches.release()

    async def read() -> None:
        for size in batches.values():
            if len(await reader.read(size * SAMPLES)) != size * SAMPLES:
                raise RuntimeError("a batch arrived incomplete")

    await asyncio.gather(submit(), finalize(), read())


async def measure(config: Any, tasks: int, repeats: int) -> dict[str, list[float]]:
    name = f"{config.explorer.name}_rollout_model_0_0"  # The runners look their model up by this name.
    actors: Any = ray.remote(NoModel), ray.remote(Coordinator)
    model, coordinator = actors[0].options(name=name).remote(config.explorer.rollout_model), actors[1].remote(config)
    await model.get_model_version.remote()
    await coordinator.prepare.remote()
    reader = get_buffer_reader(config.buffer.trainer_input.experience_buffer)
    await run_tasks(coordinator, reader, 0, min(tasks, BATCH))

    async def repeated(prefix: str, size: int, after: int) -> dict[str, list[float]]:
        meter = Meter(prefix)
        for number in range(after + 1, after + 1 + repeats):
            with meter.repeat(size):
                await run_tasks(coordinator, reader, number * tasks, size)
        return meter.figures

    default = await repeated("default_", max(1, tasks // 4), 0)
    await coordinator.stop_saving_input.remote()
    return await repeated("memory_", tasks, repeats) | default


def inside() -> None:
    """Run the measurement. This is the entry point in Trinity-RFT's environment."""
    folder, (tasks, repeats, runners) = Path(os.environ[INSIDE]), map(int, sys.argv[1:])
    if not (Path.home() / "ray_bootstrap_config.yaml").exists():
        sys.exit("refusing to start Ray without the environment that keeps it from calling out")
    with ray.init(
        address="local",
        namespace=NAMESPACE,
        include_dashboard=False,
        object_store_memory=512 << 20,
        _temp_dir=str(folder / "ray"),
    ):
        figures = asyncio.run(measure(configure(folder, runners), tasks, repeats))
        (folder / "figures.part").write_text(json.dumps(figures))
        (folder / "figures.part").rename(folder / "figures.json")


def build(venv: Path) -> Path:
    """Install Trinity-RFT in `venv`, or finish an install that was cut short, and return the path of its Python."""
    python, record, wanted = venv / "bin" / "python", venv / "baseline-requirements.txt", "\n".join(REQUIREMENTS)
    if record.exists() and record.read_text() == wanted:
        return python
    print(f"installing Trinity-RFT in {venv}", file=sys.stderr)
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    if uv := shutil.which("uv"):
        links = [f"--find-links={place}" for place in os.environ.get("PIP_FIND_LINKS", "").split()]
        subprocess.run([uv, "pip", "install", "-q", "--python", python, *links, *REQUIREMENTS], check=True)
    else:
        subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS], check=True)
    record.write_text(wanted)
    return python


def main() -> None:
    from rollstream.stack.ray import head as ray_head

    parser = baselines.parser(__doc__, 1024)
    parser.add_argument("--runners", type=baselines.positive, default=2)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv-trinity")
    given = parser.parse_args()
    python = build(given.venv.absolute())
    with baselines.scratch() as folder:
        for module in VLLM_MODULES:
            (folder / "modules" / module).mkdir(parents=True)
            (folder / "modules" / module / "__init__.py").write_text(EMPTY_MODULE)
        environment = ray_head.head_environment(folder, ray_head.joining_environment()) | {
            INSIDE: str(folder),
            "PYTHONPATH": str(folder / "modules"),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TRINITY_LOG_LEVEL": "WARNING",
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every actor compiles torch again.
        command = [str(python), "-P", "-c", "from benchmarks.baselines.trinity import inside; inside()"]
        command += map(str, (given.tasks, given.repeats, given.runners))
        figures, log = folder / "figures.json", folder / "trinity.log"
        with baselines.child(command, environment, log) as process:
            baselines.wait_for(figures.exists, process, log, timeout=3600)
        print(figures.read_text())


if __name__ == "__main__":
    main()
