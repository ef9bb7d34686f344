"""On-policy distillation in plain torch: python train.py run.yaml. README.md says how to start the run.

It keeps no checkpoints, so each start trains from the first step. ../grpo/train.py shows how to resume and to shard.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollstream as rs


def with_rest(logprobs):
    """Append the logprob of all the other tokens together, which makes a top k a whole distribution."""
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([logprobs, rest.log()], -1)


def summed_kl(model, batch):
    """KL(student || teacher) over the teacher's top k and the rest, summed over the student's sampled tokens."""
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], **batch["media"]}
    logits, acted = model(**inputs, use_cache=False).logits, batch["action_mask"]
    # Position t predicts token t + 1, and rollstream's arrays are about the token at their own position.
    student = logits[:, :-1][acted[:, 1:]].float().log_softmax(-1)
    # A teacher's embedding may have more rows than the student's, who gives those ids no probability.
    ids, size = batch["teacher_top_ids"][acted].long(), logits.shape[-1]
    student = with_rest(student.gather(-1, ids.clamp(max=size - 1)).masked_fill(ids >= size, -1e4))
    teacher = with_rest(batch["teacher_top_logprobs"][acted])
    return (student.exp() * (student - teacher)).sum()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--max-tokens", type=int, default=2048, help="in one forward pass")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with rs.connect(options.config, timeout=120) as run:
        config, reader = run.config, run.reader(run.config.training.reader)
        model = AutoModelForCausalLM.from_pretrained(config.engine.model, dtype=torch.float32).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=0)
        reader.load_state_dict(None, replay=False)
        run.publish_weights(model, step=0)

        for step in reader.steps():
            kl = 0.0
            if step.total_tokens:
                for part in step.micro_batches(options.max_tokens):
                    loss = summed_kl(model, part.to_torch(device=device)) / step.total_tokens
                    loss.backward()
                    kl += loss.item()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                print(json.dumps({"step": step.number, "kl": kl}), flush=True)
            run.publish_weights(model, step=step.number, wait=False)
            step.ack()

    model.save_pretrained(student := Path(config.dir, "student"))
    AutoTokenizer.from_pretrained(config.engine.model).save_pretrained(student)


if __name__ == "__main__":
    main()
