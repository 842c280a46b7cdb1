"""What a save does in a run that may be restarted."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_guard.checkpoints.layout import OFFLOAD_FOLDER
from ds_guard.checkpoints.set_aside import set_aside
from ds_guard.checkpoints.unfinished import mark_save
from ds_guard.events.writer import resolve_run_dir
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.supervision.plan import current_plan, may_be_restarted

logger = logging.getLogger("ds_guard")


@contextmanager
def telling_the_supervisor(directory: Path) -> Iterator[None]:
    """The mark stays if the save fails."""
    mark = None
    with never_failing("telling the supervisor of a save"):
        if current_plan() and (run_dir := resolve_run_dir()):
            mark = mark_save(run_dir, directory)
    yield
    with never_failing("telling the supervisor of a save"):
        if mark:
            mark.unlink(missing_ok=True)


def make_room_for_offload_files(folder: Path) -> None:
    """DeepSpeed crashes on saving over NVMe offload files, such as those of an attempt that was killed."""
    with never_failing("making room for a save"):
        if may_be_restarted() and (folder / OFFLOAD_FOLDER).is_dir():
            place = set_aside(folder)
            logger.warning("ds_guard: DeepSpeed cannot save over %s, so it was moved to %s", folder, place)
