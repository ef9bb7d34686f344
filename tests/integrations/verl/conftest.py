"""Keeps the tests on verl offline, and out of the environments that lack it."""

import os
from importlib.util import find_spec

if find_spec("omegaconf") and find_spec("transfer_queue"):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", OTEL_SDK_DISABLED="true")
    os.environ["TQ_NUM_THREADS"] = "1"  # With more than the machine has cores, TransferQueue warns at every call.
else:
    collect_ignore_glob = ["*.py"]
