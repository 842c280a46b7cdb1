"""What ds_guard, detect_anomaly and DebugUnderflowOverflow each say about the faults of the fault suite.

torchrun --standalone --nproc-per-node 2 -m benchmarks.fault_table

ds_guard runs on two ranks under ZeRO-2. The peers know nothing of ranks, so they get the faulty rank's model
and batch. DebugUnderflowOverflow stops at any inf, so its masks use the lowest finite number instead.
"""

import contextlib
import io
import re
import warnings

import torch

from benchmarks.engines import make_engine, print_once, start_rank
from benchmarks.planted_faults import BY_NAME, Fault, step_through


def prepared(fault: Fault, finite_masks: bool) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    model = fault.build().to(torch.half if fault.precision == "fp16" else torch.float)
    if finite_masks:
        model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.clamp(min=-6e4))
    batch = fault.batch(model, 2, faulty=True)
    if finite_masks and "masked attention" not in fault.name:
        batch["attention_mask"].clamp_(min=-6e4)
    return model, batch


def ask_detect_anomaly(name: str) -> str:
    model, batch = prepared(BY_NAME[name], finite_masks=False)
    try:
        with warnings.catch_warnings(), torch.autograd.set_detect_anomaly(True):
            warnings.simplefilter("ignore")
            BY_NAME[name].loss(model, batch).backward()
    except RuntimeError as error:
        return "`{}`".format(*re.findall(r"Function '(\w+)'", str(error)))
    return "nothing"


def ask_debug_underflow_overflow(name: str) -> str:
    from transformers.debug_utils import DebugUnderflowOverflow

    model, batch = prepared(BY_NAME[name], finite_masks="masked logit" not in name)
    debugger = DebugUnderflowOverflow(model)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            BY_NAME[name].loss(model, batch).backward()
    except ValueError as error:
        assert "inf/nan detected" in str(error)
        last_frame = error.__traceback__
        while last_frame.tb_next:
            last_frame = last_frame.tb_next
        return f"`{debugger.module_names[last_frame.tb_frame.f_locals['module']]}`"
    return "nothing"


def ask_ds_guard(name: str) -> str:
    fault = BY_NAME[name]
    torch.manual_seed(0)
    engine = make_engine(fault.build(), fault.precision, 2, accumulation=2, guard={"sanitize_inputs": False})
    step_through(engine, fault)
    (incident,) = engine.ds_guard.incidents
    if incident.origin is None:
        return f"{incident.origin_reason.partition(':')[0]}; rank {incident.ranks[0]}"
    module = f" of `{incident.origin.module}`" if incident.origin.module else ""
    sample = f", sample {incident.samples[0]}" if incident.samples else ""
    return f"{incident.origin.phase}{module}; rank {incident.origin.rank}{sample}"


def main() -> None:
    start_rank()
    print_once("| Fault | ds_guard | detect_anomaly | DebugUnderflowOverflow |\n|---|---|---|---|")
    for name in BY_NAME:
        answers = [ask(name) for ask in (ask_ds_guard, ask_detect_anomaly, ask_debug_underflow_overflow)]
        torch.distributed.broadcast_object_list(answers, src=1)
        print_once(f"| {name} | {' | '.join(answers)} |")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
