"""What Lightning's real Trainer does with a config. This runs on a rank of its own."""

import os
import tempfile
from pathlib import Path

from tests.support.cpu import prepare_deepspeed
from tests.support.ranks import DEVICE


def strategy_on_this_rank(**options):
    import torch
    from pytorch_lightning.strategies import DeepSpeedStrategy

    class OnTheRanksDevice(DeepSpeedStrategy):
        # DeepSpeed wants an index, also of a CPU.
        root_device = torch.device(DEVICE, 0 if DEVICE == "cpu" else int(os.environ["LOCAL_RANK"]))

        def setup_environment(self):
            """The original insists on CUDA, and starts the process group that this rank already has."""

        def _configure_launcher(self):
            """The rank is already running."""

    return OnTheRanksDevice(**options)


def _fit(path, arguments):
    import pytorch_lightning as lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    strategy = strategy_on_this_rank(config=path)
    trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, **quiet, **arguments)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2))
    assert strategy.deepspeed_engine.global_steps >= 2


def lightning_failure(text, **arguments):
    prepare_deepspeed()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "ds.json")
        path.write_text(text)
        try:
            _fit(path, arguments)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return None
