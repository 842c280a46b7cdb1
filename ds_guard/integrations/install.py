"""`install` and `uninstall`: every change that ds_guard makes to other libraries' modules and classes."""

from __future__ import annotations

from ds_guard.integrations.trainer_restarts import release_trainers, supervise_trainers
from ds_guard.runtime.entry import Settings, replace_initialize, restore_initialize


def install(guard: Settings = None) -> None:
    """Make every later `deepspeed.initialize` behave as `ds_guard.initialize`, whoever calls it."""
    replace_initialize(guard)
    supervise_trainers()


def uninstall() -> None:
    """Undo `install`, and any change to Trainer's class. Engines that have a guard keep it."""
    restore_initialize()
    release_trainers()
