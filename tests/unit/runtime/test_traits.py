"""A dataset's outline tells folds apart, and reads it without running its code."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from ds_guard.runtime.saves.traits import outline


class Files(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows, self.itself, self.handle = rows, self, object()

    def __getitem__(self, index):
        pytest.fail("it opens files, which workers must not inherit")


KINDS = {
    "list": lambda rows: [{"x": torch.tensor([row])} for row in rows],
    "tensors": lambda rows: TensorDataset(torch.tensor(rows).bfloat16().unsqueeze(1)),
    "subset": lambda rows: Subset(Files(list(range(100))), np.array(rows)),
    "own class": lambda rows: Files([f"image-{row}.png" for row in rows]),
    "frame": lambda rows: Files(pd.DataFrame({"text": list(map(str, rows))})),
    "arrow": lambda rows: (
        datasets.Dataset.from_dict({"x": range(100)}).select(rows).with_transform(pytest.fail)
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_folds_differ_and_a_rebuilt_one_does_not(kind):
    first, second = ([row for row in range(100) if row // 20 != fold] for fold in (1, 2))
    state = torch.get_rng_state()
    assert outline(KINDS[kind](first)) == outline(KINDS[kind](first))
    assert outline(KINDS[kind](first)) != outline(KINDS[kind](second))
    assert torch.equal(state, torch.get_rng_state())
