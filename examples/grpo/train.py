"""GRPO in plain torch: python train.py run.yaml. Kill it at any moment, and start it again to resume.

It needs a run that is up and has tasks: run.yaml has the commands. To start over, start that run with --fresh.
A fork's trainer starts from the parent's checkpoint of that step: --start-from runs/bigger/trainer-10.pt
Under torchrun the model is sharded with FSDP. A checkpoint resumes on any number of ranks.
"""

import argparse
import json
import os
import shutil
import sys
import warnings
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import rollstream as rs
from rollstream.errors import InputError

WHOLE = StateDictOptions(full_state_dict=True, cpu_offload=True)


def load_model(engine):
    revision = engine.args.get("revision")
    if not hasattr(AutoConfig.from_pretrained(engine.model, revision=revision), "vision_config"):
        return AutoModelForCausalLM.from_pretrained(engine.model, revision=revision, dtype=torch.float32)
    model = AutoModelForImageTextToText.from_pretrained(engine.model, revision=revision, dtype=torch.float32)
    # Only the language model is trained. FSDP needs the same gradients on every rank, and one may have no image.
    model.requires_grad_(False)
    for part in (model.get_decoder(), model.get_output_embeddings()):
        part.requires_grad_(True)
    return model


def action_logprobs(model, batch):
    """The logprobs of the sampled tokens, under the temperature and any truncation that they were sampled with."""
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], **batch["media"]}
    with rs.replay_routes(model, batch) if "routed_experts" in batch else nullcontext():
        logits = model(**inputs, use_cache=False).logits
    try:
        logprobs = rs.sampler_logprobs(logits, batch)
    except InputError as error:
        warnings.warn(f"{error}. Until then this trainer ignores that rule, which biases its gradient.", stacklevel=1)
        ignored = {"constrained": batch["constrained"] & False, "repetition_penalty": torch.ones(len(logits))}
        logprobs = rs.sampler_logprobs(logits, batch | ignored)
    return logprobs[batch["action_mask"]]


def summed_loss(logprobs, batch, clip_low, clip_high):
    sampled, advantages = (batch[name][batch["action_mask"]] for name in ("logprobs", "advantages"))
    ratio = (logprobs - sampled).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages).sum()


def save(latest, model, optimizer, reader, rank, keep):
    """One file, renamed into place, so that the model and the reader's state cannot disagree.

    The last `keep` are also linked as trainer-STEP.pt, for forks to start from.
    """
    weights, moments = get_state_dict(model, optimizer, options=WHOLE)
    if rank != 0:
        return
    state = reader.state_dict()
    with open(draft := latest.with_suffix(".draft"), "wb") as file:
        torch.save({"model": weights, "optimizer": moments, "reader": state}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(latest)
    (by_step := latest.with_stem(f"trainer-{state['step']}")).unlink(missing_ok=True)
    try:
        os.link(latest, by_step)
    except OSError:  # This disk has no hard links.
        shutil.copyfile(latest, by_step)
    for old in sorted(latest.parent.glob("trainer-*.pt"), key=os.path.getmtime, reverse=True)[keep:]:
        old.unlink()


def restore(path, model, optimizer, reader):
    """Returns the last step that the model has been trained on."""
    if path is None:
        # A trainer with no checkpoint is a new experiment, so it gets none of an earlier one's rollouts.
        reader.load_state_dict(None, replay=False)
        return 0
    saved, lr = torch.load(path, weights_only=True), optimizer.param_groups[0]["lr"]
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"], options=WHOLE
    )
    # The checkpoint brings its own learning rate. With another, the steps that came after it are generated anew.
    (group,) = optimizer.param_groups
    reader.load_state_dict(saved["reader"], replay=group["lr"] == lr)
    group["lr"] = lr
    print(f"Going on after step {saved['reader']['step']}, from {path}", file=sys.stderr)
    return saved["reader"]["step"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--clip-low", type=float, default=0.2)
    parser.add_argument("--clip-high", type=float, default=0.2, help="DAPO's clip-higher is 0.28")
    parser.add_argument("--steps", type=int, help="stop after this step; by default, at the end of the data")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--keep", type=int, default=3, help="how many checkpoints to keep by step")
    parser.add_argument("--start-from", type=Path, help="the checkpoint to start from, until the run has its own")
    parser.add_argument("--max-tokens", type=int, default=4096, help="in one forward pass")
    parser.add_argument("--rendezvous", help="the init_method of torch.distributed; by default, torchrun's")
    options = parser.parse_args(arguments)

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)  # FSDP and NCCL use the current device, which is otherwise 0 on every rank.
    with rs.connect(options.config, timeout=120) as run:
        config, reader = run.config, run.reader(run.config.training.reader, rank, world_size)
        model = load_model(config.engine).to(device)
        if world_size > 1:
            backend = "gloo" if device == "cpu" else "nccl"
            dist.init_process_group(backend, options.rendezvous, rank=rank, world_size=world_size)
            # A vision tower stays with the root, since a rank whose batch has no image would not run it.
            for part in (*model.get_decoder().layers, model):
                fully_shard(part)
        optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=0)

        latest = Path(config.dir, "trainer.pt")
        first = restore(latest if latest.exists() else options.start_from, model, optimizer, reader)
        trained = saved = first
        # The engines may hold the weights of steps that were lost with the last process.
        run.publish_weights(model, step=trained)

        left = max(0, options.steps - trained) if options.steps else None
        for step in islice(reader.steps(), left):
            report = {"step": step.number, "staleness": step.staleness, "replayed": step.replayed}
            # Filters can leave a step nothing to train on, and Adam would move the weights even so. Such a step is
            # still published and acknowledged, since the next one waits for that.
            if step.total_tokens:
                batches, seen = [part.to_torch(device=device) for part in step.micro_batches(options.max_tokens)], []
                for batch in batches:
                    logprobs = action_logprobs(model, batch)
                    seen.append(logprobs.detach())
                    loss = summed_loss(logprobs, batch, options.clip_low, options.clip_high)
                    # FSDP averages the gradients over the ranks, and we want the mean over the step's tokens.
                    (loss * world_size / step.total_tokens).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                report |= rs.mismatch(batches, seen)
            if step.number % config.training.sync_every == 0:
                run.publish_weights(model, step=step.number, wait=False)
            step.ack()

            rewards = [experience.reward for experience in step.experiences]
            report["reward"] = sum(rewards) / len(rewards) if rewards else None
            print(json.dumps(report | {"tasks": [f"{g.batch_id}/{g.task_id}" for g in step.groups]}), flush=True)
            if (trained := step.number) % options.save_every == 0:
                save(latest, model, optimizer, reader, rank, options.keep)
                saved = trained
        if trained != saved:
            save(latest, model, optimizer, reader, rank, options.keep)
        if config.eval and rank == 0:
            run.evaluations()  # This waits for the last eval, which stopping the run would cut off.
        if trained == first:
            print(
                f"No step is left to train on. To start over: rollstream up {options.config} --fresh", file=sys.stderr
            )
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
