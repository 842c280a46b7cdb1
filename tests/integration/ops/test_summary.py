"""The readers of a real run's events agree with each other and with DeepSpeed."""

from tests.support.accounts import agreed_account, monitor_status


def train_beside_a_frozen_engine(run_dir, bad_steps):
    import contextlib

    import torch

    import ds_guard

    def make_engine(**settings):
        model = torch.nn.Linear(4, 1)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        }
        guard = ds_guard.GuardConfig(run_dir=run_dir, progress_every=3, max_consecutive=2, **settings)
        return ds_guard.initialize(
            model=model, model_parameters=model.parameters(), config=config, guard=guard
        )[0]

    frozen, engine = make_engine(total_steps=1), make_engine(total_steps=20)
    with contextlib.suppress(ds_guard.NonFiniteError):
        for step in range(1, 21):
            engine.backward(engine(torch.ones(2, 4)).sum() * (float("inf") if step in bad_steps else 1.0))
            engine.step()
    counters = engine.global_steps, engine.skipped_steps
    engine.destroy()
    frozen.destroy()
    return counters


def test_two_engines_and_a_stop(one_rank, tmp_path):
    ((steps, skipped),) = one_rank.run(train_beside_a_frozen_engine, tmp_path, {3, 7, 8})
    assert agreed_account(tmp_path) == (steps, 20, skipped, 0) == (8, 20, 3, 0)
    assert monitor_status(tmp_path).state == "diverged"
