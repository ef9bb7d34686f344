"""Compares the demo's tokens a second with one batched transformers `generate` of the same prompts, on the CPU.

The stack runs the starter config and its tasks. Both sides have the same dtype, threads, sampling settings and token
limit. Loading is left out, and only the replies' own tokens count. The last line is a JSON object of lists, with a
value for each repeat.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import rollstream as rs
from benchmarks import baselines
from benchmarks.engines.rounds import Generate, Sample, alternate, figures
from rollstream.config import load_config
from rollstream.engines.common import cpu_threads

_STARTER = Path(str(files("rollstream.cli.starter"))) / "run.yaml"


@contextmanager
def open_model(config: rs.Config) -> Iterator[Generate]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(cpu_threads(config.engine))
    model = AutoModelForCausalLM.from_pretrained(config.engine.model, dtype="float32")
    end = model.generation_config.eos_token_id
    settings = config.sampling.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"})

    def generate(samples: list[Sample]) -> list[Sample]:
        width = max(len(sample.prompt) for sample in samples)
        ids = torch.tensor([[end] * (width - len(sample.prompt)) + sample.prompt for sample in samples])
        mask = torch.tensor([[0] * (width - len(sample.prompt)) + [1] * len(sample.prompt) for sample in samples])
        with torch.inference_mode():
            rows = model.generate(
                ids,
                attention_mask=mask,
                do_sample=True,
                max_new_tokens=config.sampling.max_tokens,
                pad_token_id=end,
                **settings,
            )[:, width:].tolist()
        replies = [row[: row.index(end) + 1] if end in row else row for row in rows]
        return [sample._replace(response=reply) for sample, reply in zip(samples, replies, strict=True)]

    yield generate


def main() -> None:
    parser = baselines.parser(__doc__, None)
    parser.set_defaults(repeats=1)
    given = parser.parse_args()
    tasks = list(rs.read_tasks(load_config(_STARTER).tasks[0]))[: given.tasks]
    with baselines.scratch() as folder:
        # The tasks are submitted once the engine has loaded, so the config must not feed them.
        overrides = [f"dir={folder}", "tasks=[]", "engine.kind=transformers", "engine.devices=[]"]
        config = load_config(_STARTER, overrides)
        print(json.dumps(figures(alternate(config, open_model, [tasks[:1], *[tasks] * given.repeats]))))


if __name__ == "__main__":
    main()
