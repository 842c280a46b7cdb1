"""The slow imports that CPU ranks share. The fork server runs this once, and `make setup` for its bytecode.

Nothing here may compute with torch, because its threads would not survive a fork.
"""

import contextlib
import gc
import importlib
import os

MODULES = [
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it, and with it torch's whole compiler
    "torch._dynamo",
    "transformers.trainer",
]

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
gc.disable()
for name in MODULES:
    with contextlib.suppress(ModuleNotFoundError):  # older releases have no Muon
        importlib.import_module(name)
gc.freeze()
gc.enable()
