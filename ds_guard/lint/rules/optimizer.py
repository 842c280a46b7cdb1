"""The optimizer's name and parameters, which DeepSpeed looks at only when it builds the optimizer."""

from __future__ import annotations

from typing import Any

from ds_guard.config import changes
from ds_guard.config.schema import lifetime
from ds_guard.config.values import UNKNOWN, is_number, show
from ds_guard.knowledge.frontends import EVERY, FILL_NO_AUTO, HUGGING_FACE, LIGHTNING, PLAIN
from ds_guard.lint.derived.optimizer_class import TITLES, builtin_name, possible_classes
from ds_guard.lint.derived.parameters import not_a_bool, not_a_number, unknown_parameter, unless_newer
from ds_guard.lint.finding import Finding
from ds_guard.lint.reviews import training, usage
from ds_guard.lint.rule import (
    Phase,
    Reports,
    advice,
    error,
    error_or_warning,
    move,
    remove,
    rule,
    set_to,
    warning,
)
from ds_guard.lint.rules.examples import adamw, optimizer, zero
from ds_guard.lint.run import Run
from ds_guard.lint.spelling import is_typo, nearest

TYPE = ("optimizer", "type")
PARAMS = ("optimizer", "params")
_ONE_BIT = ("onebitadam", "zerooneadam", "onebitlamb")
_TESTED_WITH_ZERO = ("adam", "adamw", "adagrad", "lion", "muadam", "muadamw")
_CLASS_PREFIXES = ("torch.optim.", "deepspeedcpu", "deepspeed", "fused", "cpu")
_OTHER_NAMES = {"learning_rate": "lr", "epsilon": "eps", "adam_epsilon": "eps", "adamw_mode": "adam_w_mode"}
_MUON_NUMBERS = ("lr", "muon_lr", "adam_lr", "momentum", "weight_decay", "eps")
_MUON_PARAMS = (*_MUON_NUMBERS, "betas", "ns_method", "per_head_muon", "foreach")
_NEVER_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "lr_decay", "alpha", "rho", "momentum_decay")
_SETS_THE_RATE = ("WarmupDecayLR", "OneCycle", "LRRangeTest")
_SGD = optimizer("SGD", lr=0.001)


@rule(
    "error",
    optimizer("FusedAdam", lr=0.001),
    adamw(lr=0.001),
    reviews=[training.library_builds_the_optimizer],
)
def optimizer_type(run: Run) -> Reports:
    """DeepSpeed cannot build or step the optimizer of this name.

    It knows its own optimizers, in any case, and the classes in `torch.optim`, by their exact names. It picks
    the fused or the CPU kernel itself.
    """
    name, block = run.optimizer_type, run.data.get("optimizer")
    is_replaced = run.caller is not None and run.caller.has_optimizer
    if name is None and isinstance(block, dict) and not is_replaced:
        message, help = "the optimizer block has no type", 'add "type": "AdamW", or delete the block'
        if run.is_for_hugging_face:
            yield error("initialize", TYPE, message, help, only=HUGGING_FACE)
        yield error(
            "initialize", TYPE, message, help, only=LIGHTNING, label="Lightning then passes no optimizer"
        )
        yield warning(TYPE, message, help, label="DeepSpeed ignores the block")
    if not isinstance(name, str) or builtin_name(run):
        return
    if name in ("LBFGS", "SparseAdam"):
        reason = "a closure" if name == "LBFGS" else "gradients that are all sparse"
        phase: Phase | None = "training" if name == "LBFGS" or run.caller is None else None
        yield error_or_warning(phase, TYPE, f"{name} needs {reason} to take a step", 'use "AdamW"')
    elif not possible_classes(run):
        yield _unknown_optimizer(run, name)


def _unknown_optimizer(run: Run, name: str) -> Finding:
    added, removed = lifetime("optimizers", name.lower())
    if removed or added:
        change = f"removed in DeepSpeed {removed}" if removed else f"added in DeepSpeed {added}"
        return error(
            "initialize", TYPE, f"the optimizer {name} was {change}", 'use "Adam", "AdamW" or "Lamb"'
        )
    in_torch = (
        known.removeprefix("torch.optim.") for known in run.release.signatures if known.count(".") == 2
    )
    names = dict.fromkeys(
        [*(title for title in TITLES if title.lower() in run.release.optimizers), *in_torch]
    )
    bare = name.lower().removesuffix("_fused").removesuffix("_torch").removesuffix("_hf")
    for prefix in _CLASS_PREFIXES:
        bare = bare.removeprefix(prefix)
    close = nearest(bare, names)
    help = (
        f"did you mean {' or '.join(map(show, close))}?" if close else "pass your own optimizer to initialize"
    )
    fix = set_to(TYPE, close[0]) if len(close) == 1 else None
    message = f"DeepSpeed knows no optimizer {show(name)}"
    return error_or_warning(unless_newer(run, "initialize"), TYPE, message, help, fix=fix)


def _own_parameters(run: Run) -> list[str]:
    """What DeepSpeed takes out of the params before it calls the constructor."""
    if builtin_name(run) not in ("adam", "adamw", "muon"):
        return []
    newer = ["fp32_optimizer_states"] if run.release.since(changes.ADAM_TAKES_STATE_DTYPE) else []
    return ["torch_adam", "adam_w_mode", *newer]


@rule("error", adamw(learning_rate=0.001), adamw(lr=0.001))
def optimizer_parameter(run: Run) -> Reports:
    """A parameter that the optimizer's constructor does not take.

    The class depends on the rest of the config: Adam is FusedAdam, or DeepSpeedCPUAdam with optimizer
    offload, or torch's own with `torch_adam`.
    """
    classes = possible_classes(run)
    signatures = [run.release.signatures[name] for name in classes]
    is_muon = builtin_name(run) == "muon"
    if not is_muon and (not classes or any(signature.takes_any for signature in signatures)):
        return
    taken = _MUON_PARAMS if is_muon else [name for signature in signatures for name in signature.names]
    names = [name for name in dict.fromkeys([*taken, *_own_parameters(run)]) if name != "adamw_mode"]
    for name in run.params("optimizer"):
        if name not in names and name != "max_grad_norm":
            phase = "initialize" if is_typo(name, names) else unless_newer(run, "initialize")
            owner = "Muon" if is_muon else classes[0]
            yield unknown_parameter(
                run, (*PARAMS, name), owner, names, _OTHER_NAMES, None if is_muon else phase
            )


@rule("error", adamw(max_grad_norm=1.0), adamw() | {"gradient_clipping": 1.0})
def max_grad_norm(run: Run) -> Reports:
    """Clipping is given as an optimizer parameter. DeepSpeed takes it only as `gradient_clipping`."""
    params = run.params("optimizer")
    if "max_grad_norm" not in params or run.value("optimizer.type") is None:
        return
    path, message = (*PARAMS, "max_grad_norm"), "max_grad_norm is no optimizer parameter"
    phase: Phase | None = "initialize" if run.optimizer_type is not None else None
    if "gradient_clipping" in run.data:
        help, fix = "delete it: gradient_clipping is the one that counts", remove(path)
    else:
        help, fix = 'use "gradient_clipping" at the top level', move(path, ("gradient_clipping",), safe=False)
    yield error_or_warning(phase, path, message, help, on_key=True, fix=fix)


@rule("error", adamw(lr="0.001"), adamw(lr=0.001))
def optimizer_value(run: Run) -> Reports:
    """A parameter's value has the wrong type or range.

    Nothing converts these values. torch's optimizers check ranges; DeepSpeed's kernels do not, so there a
    negative rate is a warning.
    """
    classes, params = possible_classes(run), run.params("optimizer")
    if classes:
        defaults = run.release.signatures[classes[0]].defaults
    elif builtin_name(run) == "muon":
        defaults = dict.fromkeys(_MUON_NUMBERS, 0.0)
    else:
        return
    in_torch = bool(classes) and all(name.startswith("torch.") for name in classes)
    for name, value in params.items():
        path, default = (*PARAMS, name), defaults.get(name)
        if value is UNKNOWN or name == "max_grad_norm":
            continue
        if name == "betas" and name in defaults:
            yield from _betas(run, value, in_torch)
        elif isinstance(default, bool) or name in _own_parameters(run):
            if isinstance(value, str):
                # The CPU kernel's binding takes no text.
                is_bound = name == "bias_correction" or (name, builtin_name(run)) == ("adam_w_mode", "adam")
                yield not_a_bool(
                    path, value, "training" if is_bound and classes == ["DeepSpeedCPUAdam"] else None
                )
        elif is_number(default) and not is_number(value):
            yield not_a_number(path, value, _first_use(run, name, classes))
        elif is_number(default) and name in _NEVER_NEGATIVE and not value >= 0:
            message = f"{name} must not be {show(value)}"
            yield error_or_warning("initialize" if in_torch else None, path, message, "use 0 or more")
    if classes:
        yield from _combinations(run, params, classes)


def _first_use(run: Run, name: str, classes: list[str]) -> Phase | None:
    """The fused kernels first read a value in a step, by when a scheduler may have replaced it."""
    if classes and not any(one.startswith("Fused") for one in classes):
        return "initialize"
    peak = run.params("scheduler").get("warmup_max_lr")
    sets_rate = run.scheduler_type in _SETS_THE_RATE or (
        run.scheduler_type == "WarmupLR" and peak is not None
    )
    has_own_scheduler = run.caller is not None and run.caller.has_scheduler
    if name == "lr" and (sets_rate or has_own_scheduler):
        return None
    return None if name == "betas" and run.scheduler_type == "OneCycle" else "training"


def _betas(run: Run, betas: Any, in_torch: bool) -> Reports:
    path, phase = (*PARAMS, "betas"), _first_use(run, "betas", possible_classes(run))
    if not isinstance(betas, list) or len(betas) != 2:
        yield error_or_warning(
            phase, path, f"betas must be two numbers, not {show(betas)}", "write [0.9, 0.999]"
        )
        return
    for index, beta in enumerate(betas):
        if isinstance(beta, (str, list, dict)) or beta is None:
            yield not_a_number((*path, index), beta, phase)
        elif is_number(beta) and not 0 <= beta < 1:
            message = f"each of betas must be at least 0 and below 1, not {show(beta)}"
            yield error_or_warning(
                "initialize" if in_torch else None, (*path, index), message, "write [0.9, 0.999]"
            )
        elif (
            in_torch
            and isinstance(beta, int)
            and possible_classes(run)[0] in ("torch.optim.Adam", "torch.optim.AdamW")
        ):
            # Older torch releases take it, and in `initialize` torch can speak for itself.
            message, help = (
                "torch's Adam takes betas only as floats",
                "write 1e-12; Hjson reads 0.0 as a whole number",
            )
            # Strict JSON keeps 0.0 a float.
            only = PLAIN if run.is_for_hugging_face or run.frontends == LIGHTNING else EVERY
            yield error_or_warning(
                None if run.caller else "initialize", (*path, index), message, help, only=only
            )


def _combinations(run: Run, params: dict[str, Any], classes: list[str]) -> Reports:
    if params.get("amsgrad") and classes[0].endswith(("FusedAdam", "FusedLamb", "CPUAdam")):
        refuses = "DeepSpeedCPUAdam" not in classes or run.release.since(changes.CPU_ADAM_REFUSES_AMSGRAD)
        phase: Phase | None = "initialize" if refuses else None
        help = 'add "torch_adam": true, or delete the key'
        yield error_or_warning(phase, (*PARAMS, "amsgrad"), f"{classes[0]} has no AMSGrad", help)
    lacks_momentum = params.get("momentum", 0) == 0 or params.get("dampening", 0) not in (0, UNKNOWN)
    if classes == ["torch.optim.SGD"] and params.get("nesterov") and lacks_momentum:
        message = "nesterov needs a momentum and no dampening"
        yield error("initialize", (*PARAMS, "nesterov"), message, 'add "momentum": 0.9')


@rule("error", _SGD | zero(1), _SGD | zero(1) | {"zero_allow_untested_optimizer": True})
def optimizer_with_zero(run: Run) -> Reports:
    """ZeRO does not accept this optimizer as it is configured.

    Optimizers other than Adam, AdamW, Adagrad, Lion and Muon need `zero_allow_untested_optimizer`. The 1-bit
    optimizers exclude ZeRO, and Muon at stage 3 excludes `reduce_scatter`.
    """
    name, stage = builtin_name(run), run.at("zero_optimization.stage")
    if run.stage not in (1, 2, 3) or not (name or possible_classes(run)):
        return
    is_tested = name in _TESTED_WITH_ZERO or (name == "muon" and run.release.since(changes.MUON_TESTED))
    if name in _ONE_BIT:
        yield error(
            "initialize", TYPE, f"{run.optimizer_type} does not work with ZeRO", "use stage 0", also=stage
        )
    elif name == "muon" and run.stage == 3 and not run.release.since(changes.MUON_AT_STAGE_3):
        message = f"Muon at ZeRO stage 3 was added in DeepSpeed {changes.MUON_AT_STAGE_3}"
        yield error("initialize", TYPE, message, "upgrade, or use stage 2", also=stage)
    elif name == "muon" and run.stage == 3 and run.value("zero_optimization.reduce_scatter"):
        path = run.at("zero_optimization.reduce_scatter")
        message, fix = "Muon at ZeRO stage 3 excludes reduce_scatter", set_to(path, False, safe=False)
        yield error("initialize", path, message, 'set "reduce_scatter": false', also=TYPE, fix=fix)
    elif not is_tested and run.is_off("zero_allow_untested_optimizer"):
        message = f"{run.optimizer_type} is not among the optimizers that ZeRO is tested with"
        help, fix = (
            'add "zero_allow_untested_optimizer": true',
            set_to(("zero_allow_untested_optimizer",), True, safe=False),
        )
        yield error_or_warning(unless_newer(run, "initialize"), TYPE, message, help, also=stage, fix=fix)


@rule(
    "error",
    optimizer("Lamb") | {"fp16": {"enabled": True, "loss_scale": 128}},
    optimizer("Lamb") | {"fp16": {"enabled": True, "loss_scale": 0}},
    needs="a GPU for the passing example, since Lamb is a CUDA kernel",
)
def lamb_loss_scale(run: Run) -> Reports:
    """Lamb needs dynamic loss scaling.

    If the script passes its own optimizer, DeepSpeed ignores the optimizer block and makes no such check.
    """
    name, scale = run.optimizer_type, run.value("fp16.loss_scale")
    if not isinstance(name, str) or name.lower() not in ("lamb", "onebitlamb"):
        return
    if is_number(scale) and scale != 0:
        path = ("fp16", "loss_scale")
        fix = set_to(path, 0, safe=False)
        yield error("initialize", path, f"{name} needs dynamic loss scaling", "use 0", also=TYPE, fix=fix)
    elif run.dtype == "bf16" and not run.release.since(changes.FP16_IS_PYDANTIC):
        message = f"{name} with bf16 was added in DeepSpeed {changes.FP16_IS_PYDANTIC}"
        yield error("initialize", TYPE, message, "upgrade, or use fp16", also=run.at("bf16.enabled"))


@rule("advice", optimizer("Adam", weight_decay=0.1), optimizer("AdamW", weight_decay=0.1))
def adam_is_adamw(run: Run) -> Reports:
    """DeepSpeed's "Adam" decouples weight decay by default, so it is AdamW; and its "AdamW" always does."""
    name, params = builtin_name(run), run.params("optimizer")
    decays = params.get("weight_decay") is UNKNOWN or params.get("weight_decay")
    if name == "adam" and decays and "adam_w_mode" not in params:
        help = 'write "AdamW", or add "adam_w_mode": false for L2 regularisation'
        yield advice(
            TYPE, "this Adam runs as AdamW", help, also=(*PARAMS, "weight_decay"), fix=set_to(TYPE, "AdamW")
        )
    elif name == "adamw" and params.get("adam_w_mode") is False:
        yield advice(
            (*PARAMS, "adam_w_mode"), "AdamW ignores adam_w_mode", 'use "Adam" for L2 regularisation'
        )


@rule(
    "warning",
    zero(2, offload_optimizer={"device": "cpu"}),
    zero(2, offload_optimizer={"device": "cpu"}) | adamw(),
    reviews=[usage.named_for_inference, training.code_has_a_cpu_optimizer],
)
def offload_needs_cpu_optimizer(run: Run) -> Reports:
    """With optimizer offload, the script's own optimizer must be DeepSpeedCPUAdam or DeepSpeedCPULion.

    Transformers and Accelerate swap it for you.
    """
    is_open = run.caller is None and not run.is_for_hugging_face and "optimizer" not in run.data
    if is_open and run.offload("optimizer") in ("cpu", "nvme") and run.value("zero_force_ds_cpu_optimizer"):
        message = "optimizer offload refuses a torch optimizer, and the config names none of its own"
        help = 'add an optimizer block, pass DeepSpeedCPUAdam, or set "zero_force_ds_cpu_optimizer": false'
        yield warning(
            run.at("zero_optimization.offload_optimizer"), message, help, on_key=True, only=FILL_NO_AUTO
        )
