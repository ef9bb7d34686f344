"""The same run, trained by TRL in place of train.py: python train_trl.py run.yaml [STEPS]. Needs the `trl` extra.

It loads no checkpoint, so each time it trains from step 1, on rollouts that are generated anew.
"""

import sys

from trl import GRPOConfig, GRPOTrainer

import rollstream as rs

with rs.connect(sys.argv[1], timeout=120) as run:
    args = GRPOConfig(
        output_dir=str(run.config.dir / "trl"),
        num_generations=8,  # The tasks' n.
        per_device_train_batch_size=8 * run.config.training.groups_per_step,
        max_steps=int(sys.argv[2]) if len(sys.argv) > 2 else 16,
        learning_rate=2e-5,
        bf16=False,
    )
    GRPOTrainer(run.config.engine.model, args=args, **run.for_trl()).train()
