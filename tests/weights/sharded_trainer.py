"""One of two FSDP ranks for test_ranks.py: sharded_trainer.py CONFIG FOLDER RANK. Prints a line for each event."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import rollstream as rs
from rollstream.errors import InputError
from rollstream.weights.sources import ranks

TIMEOUT = 2

if __name__ == "__main__":
    ranks._PIECE_BYTES = 5000  # The larger matrices then go in pieces, the last of which is short.
    config, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    model = AutoModelForCausalLM.from_pretrained(folder / "trained")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    with rs.connect(config) as run:
        dist.barrier()
        _set_pg_timeout(timedelta(seconds=TIMEOUT))
        print("publishing", flush=True)
        for weights in (model, model.state_dict()):
            publication = run.publish_weights(weights, step=1)
            print(publication.version, publication.kind, flush=True)
        with torch.no_grad():
            model.model.norm.weight.to_local().fill_(torch.nan if rank else 1)
        try:
            run.publish_weights(model, step=2)
        except InputError as error:
            print(error, flush=True)
    dist.destroy_process_group()
