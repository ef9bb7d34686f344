"""Trainers of the real TRL on the toy task, with a run on a rig or with none."""

import asyncio

import pytest

from tests.support.toy import WANTED

OPTIONS = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 4,
    "max_steps": 2,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
}


def toy_dataset(count=64, conversational=True, **columns):
    """Return a data set of toy prompts. Each further column is a function of the row's number."""
    from datasets import Dataset

    texts = (list(WANTED) * count)[:count]
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": text}] if conversational else text}
            | {"wanted": WANTED[text], "number": number}
            | {name: value(number) for name, value in columns.items()}
            for number, text in enumerate(texts)
        ]
    )


def toy_reward(completions, wanted, **_):
    replies = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [sum(c in characters for c in reply) / 4 for reply, characters in zip(replies, wanted, strict=True)]


class Recording:
    """A reward function that keeps the arguments of its calls. Its rewards differ within a group."""

    def __init__(self):
        self.calls = []

    def __call__(self, **arguments):
        self.calls.append(arguments)
        return [float(sum(ids) % 7) for ids in arguments["completion_ids"]]

    def column(self, name):
        return [call[name] for call in self.calls]


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def largest_gap(one, other):
    """Return the largest difference between the weights of two models."""
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


@pytest.fixture
def trl_trainer(tiny_model, tmp_path):
    """Return a function that builds our trainer, or TRL's if it is given no `run`. `options` are GRPOConfig's."""

    def build(options=None, model=None, **arguments):
        import trl

        from rollstream.integrations.trl import GRPOTrainer

        args = trl.GRPOConfig(**{"output_dir": str(tmp_path / "trl")} | OPTIONS | (options or {}))
        kind = GRPOTrainer if "run" in arguments else trl.GRPOTrainer
        return kind(model or str(tiny_model), args=args, **arguments)

    return build


@pytest.fixture
def trl_run(toy_rig, trl_trainer):
    """Return a function that starts a run with no reward on a rig. The rig's `train` builds and runs a trainer."""

    async def start(**settings):
        usual = {"training": {"max_staleness": 0}, "reward": {}}
        sampling = {"sampling": {"ignore_eos": False} | settings.pop("sampling", {})}
        rig = await toy_rig(**usual | sampling | settings)

        def train(options=None, resume=None, **arguments):
            trainer = trl_trainer(options, run=rig.path, **arguments)
            trainer.train(resume)
            return trainer

        rig.train = lambda *args, **arguments: asyncio.to_thread(train, *args, **arguments)
        return rig

    return start
