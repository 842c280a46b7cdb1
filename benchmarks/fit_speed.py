"""The time and memory that `ds-guard fit` takes, alone and with its suggestions."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measured_memory import write_model

SHAPES = {
    "8B": {"hidden": 4096, "layers": 32, "intermediate_size": 14336, "num_attention_heads": 32},
    "70B": {"hidden": 8192, "layers": 80, "intermediate_size": 28672, "num_attention_heads": 64},
}
# The model, the stage, the ranks and the GPU's size. Each model has a job that fits and one that does not.
JOBS = [("8B", 2, 8, 40), ("8B", 3, 8, 80), ("70B", 3, 64, 40), ("70B", 3, 64, 140)]


def run(words: list[str], folder: str) -> tuple[float, float, dict[str, object]]:
    """The seconds, the most memory in GB that its processes held together, and the answer."""
    command = [str(Path(sys.executable).with_name("ds-guard")), "fit", "ds.json", "--format", "json", *words]
    began, most = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, cwd=folder, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                most = max(
                    most, sum(one.memory_full_info().pss for one in [process, *process.children(True)])
                )
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.5)
        output.seek(0)
        return time.perf_counter() - began, most / 1e9, json.load(output)


def main() -> None:
    for name, stage, ranks, size in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            shape = SHAPES[name] | {"vocab_size": 128256, "num_key_value_heads": 8, "head_dim": 128}
            model = write_model(Path(folder, "model"), "llama", **shape)
            batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4}
            config = batch | {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
            Path(folder, "ds.json").write_text(json.dumps(config))
            words = ["--model", model, "--world-size", str(ranks), "--gpu-memory", str(size)]
            words += ["--sequence-length", "4096"]
            alone, memory, _ = run([*words, "--no-suggestions"], folder)
            whole, most, answer = run(words, folder)
        suggestions = answer["suggestions"]
        assert isinstance(suggestions, list)
        found = (
            f"micro-batch {answer['largest_micro_batch']}"
            if answer["fits"]
            else f"{len(suggestions)} changes"
        )
        print(
            f"{name}, ZeRO-{stage}, {ranks} ranks of {size} GiB: {alone:.1f} s and {memory:.2f} GB; "
            f"with {found} {whole:.1f} s ({whole / alone:.2f} times) and {most:.2f} GB"
        )


if __name__ == "__main__":
    main()
