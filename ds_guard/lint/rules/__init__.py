"""The rules, one topic a file. Importing a file registers its rules."""

from ds_guard.lint.rules import (  # noqa: F401
    accelerate_file,
    batch,
    features,
    hugging_face,
    keys,
    lightning,
    loss_scaling,
    optimizer,
    precision,
    releases,
    scheduler,
    text,
    values,
    zero,
    zero_effect,
)
