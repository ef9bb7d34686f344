"""A TRL script that teaches a model to answer in digits or in letters. Needs the `trl` and `transformers` extras.

    python train.py --output_dir out --max_steps 40

It takes any of GRPOConfig's options, and resumes with `--resume_from_checkpoint out/checkpoint-N`. It differs from a
script for plain TRL in one import and in `run=`.
"""

import string

from datasets import Dataset
from transformers import HfArgumentParser

from rollstream.integrations.trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALPHABETS = {"reply like 1234": string.digits, "reply like abcd": "abcdefghij"}
dataset = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": question}], "alphabet": alphabet, "number": number}
        for number, (question, alphabet) in enumerate(list(ALPHABETS.items()) * 200)
    ]
)


def in_alphabet(completions, alphabet, **_):
    """Return the share of each reply's characters that are of the wanted kind."""
    replies = [completion[0]["content"] for completion in completions]
    return [
        sum(c in wanted for c in reply) / max(len(reply), 4) for reply, wanted in zip(replies, alphabet, strict=True)
    ]


def says_something(completions, **_):
    return [float(bool(completion[0]["content"].strip())) for completion in completions]


parser = HfArgumentParser(GRPOConfig)
parser.set_defaults(per_device_train_batch_size=32, max_completion_length=16, learning_rate=2e-5, logging_steps=1)
parser.set_defaults(reward_weights=[1.0, 0.1], bf16=False)
(args,) = parser.parse_args_into_dataclasses()
trainer = GRPOTrainer(MODEL, [in_alphabet, says_something], args, train_dataset=dataset, run="run.yaml")
trainer.train(args.resume_from_checkpoint)
trainer.save_state()
