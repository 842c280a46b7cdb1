"""Configs whose fate is decided after DeepSpeedConfig. They carry no verdict: real DeepSpeed gives it.

None of them needs a compiled kernel to reach its verdict.
"""

import itertools

FP16 = {"enabled": True, "initial_scale_power": 4}
BF16 = {"enabled": True}
PRECISIONS = ({}, {"fp16": FP16}, {"bf16": BF16})
CPU = {"device": "cpu", "pin_memory": False}


def adam(kind="AdamW", **params):
    return {"optimizer": {"type": kind, "params": {"lr": 1e-3, "torch_adam": True, **params}}}


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def zero(stage, **settings):
    return {"zero_optimization": {"stage": stage, **settings}}


def raw_values():
    for key, values in {
        "gradient_clipping": ("1.0", "auto", None, -1, True, [1], 0),
        "steps_per_print": (0, "10", "auto", None, -1, 2.5, [1], False),
        "gradient_predivide_factor": (0, "1.0", None, 2, "auto"),
        "log_level": ("ERROR", "loud", 3, None, "auto", "warn"),
        "gradient_accumulation_steps": (2.0, 1.5, True, None),
        "train_batch_size": (2.0,),
        "dump_state": ("false",),
        "memory_breakdown": ("auto",),
        "disable_python_gc": ("false",),
        "zero_optimization": (False,),
    }.items():
        for value in values:
            yield {key: value}
    for value in ("1.0", None):
        yield {"gradient_clipping": value, **zero(2)}
        yield {"gradient_clipping": value, "bf16": BF16}
    for settings in (
        {"profile_step": "1"},
        {"module_depth": "2"},
        {"top_modules": "1"},
        {"top_modules": None},
    ):
        yield {"flops_profiler": {"enabled": True, "detailed": False, **settings}}
    yield {"flops_profiler": {"enabled": True, "recompute_fwd_factor": "0"}}
    yield {"flops_profiler": {"enabled": False, "module_depth": "2"}}
    yield {"activation_checkpointing": {"number_checkpoints": "x", "contiguous_memory_optimization": True}}


def precision():
    for mode, dtype, stage in itertools.product(PRECISIONS, ("fp32", "fp16", "bf16"), (0, 1, 2, 3)):
        yield {**mode, "data_types": {"grad_accum_dtype": dtype}, **zero(stage)}
    for key, value in itertools.product(
        ("grad_accum_dtype", "param_dtype", "buffer_dtype"), ("float32", "FP32", "bf16", "auto", None)
    ):
        yield {"data_types": {key: value}}
        yield {"data_types": {key: value}, "bf16": BF16, **zero(2)}
    for stage, settings in itertools.product(
        (0, 1),
        (
            {"loss_scale_window": 0},
            {"loss_scale_window": -1},
            {"loss_scale_window": "2"},
            {"loss_scale_window": True},
            {"loss_scale_window": 0, "loss_scale": 8},
            {"min_loss_scale": 0},
            {"min_loss_scale": 0.5},
            {"hysteresis": 0},
            {"initial_scale_power": -2},
            {"initial_scale_power": 40},
            {"initial_scale_power": 63},
            {"initial_scale_power": 64},
            {"initial_scale_power": 1024},
            {"loss_scale": -1},
            {"loss_scale": "8"},
            {"loss_scale": "auto"},
            {"loss_scale": float("inf")},
            {"fp16_master_weights_and_grads": True},
        ),
    ):
        yield {"fp16": {**FP16, **settings}, **zero(stage)}
    for stage in (1, 2, 3):
        yield {"fp16": {**FP16, "fp16_master_weights_and_grads": True}, **zero(stage)}
        yield {"fp16": {"fp16_master_weights_and_grads": True}, **zero(stage)}
        yield {"bf16": {**BF16, "bf16_master_weights_and_grads": True}, **zero(stage)}
        yield {
            "bf16": {**BF16, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True},
            **zero(stage),
        }
        yield {"fp16": {"enabled": False, "loss_scale": 8}, "bf16": BF16, **zero(stage)}
    for mode, dtype in itertools.product(PRECISIONS, ("bfloat16", "float32", "int8")):
        yield {**mode, "torch_autocast": {"enabled": True, "dtype": dtype}, **zero(1)}
    yield {"torch_autocast": {"enabled": True}}
    yield {"torch_autocast": {"enabled": True}, **zero(2)}
    for modules in (["Linear"], ["torch.nn.Linear"], "torch.nn.Linear"):
        yield {"torch_autocast": {"enabled": True, "dtype": "bf16", "lower_precision_safe_modules": modules}}
    yield {"torch_autocast": {"enabled": True, "dtype": "bf16"}, **zero(2, zero_quantized_weights=True)}
    yield {"amp": {"enabled": True}, **zero(1)}
    yield {"amp": {"enabled": True}, "fp16": FP16}
    yield {"amp": {"enabled": False}}


def zero_settings():
    for stage in (0, 1, 2, 3):
        for settings in (
            {"allgather_bucket_size": 1001},
            {"allgather_bucket_size": 0},
            {"reduce_bucket_size": 0},
            {"reduce_bucket_size": 1},
            {"sub_group_size": 0},
            {"legacy_stage1": True},
            {"contiguous_gradients": False},
            {"reduce_scatter": False},
            {"zero_hpz_partition_size": 0},
            {"zero_hpz_partition_size": 4},
            {"compute_grad_norm": False},
            {"stage3_max_live_parameters": 0, "stage3_prefetch_bucket_size": 0},
            {"offload_param": {"device": "nvme"}},
            {"offload_param": CPU},
            {"offload_optimizer": CPU},
            {"offload_optimizer": {**CPU, "device": "nvme"}},
            {"offload_optimizer": {**CPU, "ratio": 0.5}},
            {"offload_optimizer": {"device": "none", "ratio": 0.5}},
        ):
            yield {**adam(), **zero(stage, **settings)}
        for reduce_scatter in (True, False):
            yield {"prescale_gradients": True, **zero(stage, reduce_scatter=reduce_scatter)}
            yield {"gradient_predivide_factor": 2, **zero(stage, reduce_scatter=reduce_scatter)}
            yield {"gradient_predivide_factor": 0, **zero(stage, reduce_scatter=reduce_scatter)}
        yield {"managed_gradient_accumulation": False, **zero(stage, overlap_comm=True)}
        yield {"gradient_clipping": 0, **zero(stage, compute_grad_norm=False)}
    for stage in (0, 1, 2):
        yield zero(stage, zenflow={"update_interval": 2})
        yield {"data_types": {"grad_accum_dtype": "int8"}, **zero(stage)}
    yield {"prescale_gradients": "false", **zero(2)}
    yield {"prescale_gradients": True, "gradient_allreduce_op": "sum", **zero(2)}
    yield {"gradient_clipping": 0, **adam(), **zero(2, compute_grad_norm=False, offload_optimizer=CPU)}
    yield zero(3, zero_quantized_gradients=True, reduce_scatter=False)
    fp32_grads = {"bf16": BF16, "data_types": {"grad_accum_dtype": "fp32"}}
    for settings in ({"allgather_bucket_size": 1001}, {"legacy_stage1": True}, {"compute_grad_norm": False}):
        yield {**fp32_grads, "gradient_clipping": 0, **zero(1, **settings)}


def optimizers():
    for params in (
        *({"lr": value} for value in ("1e-3", "auto", -1, 0, None, [1e-3], True)),
        *(
            {"betas": value}
            for value in ("auto", 0.9, [0.9], [0.9, 0.99, 0.9], [0.9, 1.0], ["0.9", 0.99], None)
        ),
        *({"betas": value} for value in ([0, 0.99], [0.0, 0.99])),
        *({"eps": value} for value in ("1e-8", -1, 0)),
        *({"weight_decay": value} for value in ("0.1", -1, None)),
        {"bias_correction": True},
        {"amsgrad": True},
        {"amsgrad": "false"},
        {"adam_w_mode": False},
        {"adamw_mode": True},
        {"fp32_optimizer_states": True},
        {"foreach": False},
        {"max_grad_norm": 0},
        {"momentum": 0.9},
        {"_comment": "x"},
        {"params": 1},
    ):
        yield adam(**params)
    for kind in (
        "adamw",
        "ADAM",
        "FusedAdam",
        "DeepSpeedCPUAdam",
        "sgd",
        "adamw_torch",
        "auto",
        "",
        "Optimizer",
    ):
        yield adam(kind)
    for kind, stage in itertools.product(
        ("SGD", "RMSprop", "Adagrad", "Adamax", "RAdam", "Adafactor"), (0, 1)
    ):
        yield {**optimizer(kind, lr=1e-3), **zero(stage)}
    for kind in ("SparseAdam", "LBFGS"):
        yield optimizer(kind, lr=1e-3)
    yield {**optimizer("SGD", lr=1e-3), **zero(2), "zero_allow_untested_optimizer": "false"}
    for params in ({"betas": [0.9, 0.99]}, {"momentum": -1}, {"momentum": "0.9"}, {"nesterov": True}, {}):
        yield optimizer("SGD", **params)
    yield optimizer("SGD", nesterov=True, momentum=0.9)
    yield optimizer("SGD", torch_adam=True)
    yield optimizer("Adam", amsgrad=True)
    yield optimizer("Adam", learning_rate=1e-3)
    yield optimizer("Lion", eps=1e-8)
    yield {**optimizer("AdamW", set_grad_none=True), **zero(2, offload_optimizer=CPU)}
    yield {**optimizer("AdamW", adamw_mode=True), **zero(2, offload_optimizer=CPU)}
    yield {**optimizer("Lamb"), "fp16": {**FP16, "loss_scale": 8}}
    yield {**optimizer("OneBitAdam"), **zero(1)}
    yield {"optimizer": {"type": "SGD"}}
    yield {"optimizer": {"type": "SGD", "params": None}}
    yield {"optimizer": {"params": {"lr": "x"}}}
    for stage in (1, 2, 3):
        yield {**optimizer("Muon", lr=1e-3, torch_adam=True), **zero(stage)}


def schedulers():
    total = {"total_num_steps": 9}
    for kind, needs in (("WarmupLR", {}), ("WarmupDecayLR", total), ("WarmupCosineLR", total)):
        for params in (
            *({"warmup_num_steps": value} for value in (0, -1, 1, 2.0, 2.5, "2", "auto", None, True)),
            *({"warmup_max_lr": value} for value in ("1e-3", None, [1e-3], -1)),
            *({"total_num_steps": value} for value in (0, 2, "9", None, 9.5)),
            *({"warmup_type": value} for value in ("linear", "cosine", None, ["log"])),
            {"warmup_min_lr": "0"},
            {"warmup_min_ratio": "0"},
            {"warmup_min_ratio": "0", "warmup_num_steps": 5},
            {"cos_min_ratio": "0"},
            {"last_batch_iteration": "-1"},
        ):
            yield scheduler(kind, **{**needs, "warmup_num_steps": 2, **params})
        yield scheduler(kind)
        yield {"scheduler": {"type": kind}}
    cycle = {"cycle_min_lr": 1e-4, "cycle_max_lr": 1e-3}
    for params in (
        *({"cycle_first_step_size": value} for value in (0, -1, "5", "x", None)),
        *({"cycle_second_step_size": value} for value in (0, -1, "5", None)),
        {"cycle_first_step_size": 0, "cycle_second_step_size": 5},
        {"cycle_max_lr": "1e-3"},
        {"decay_step_size": "0"},
        {"decay_lr_rate": "0"},
        {"cycle_min_mom": "0.8"},
        {"cycle_min_mom": "0.8", "cycle_momentum": False},
        {"cycle_first_stair_count": "2"},
    ):
        yield scheduler("OneCycle", **{**cycle, **params})
    yield scheduler("OneCycle", cycle_min_lr=1e-4)
    for value in (0, -1, 2.5, "2", 2):
        yield scheduler("LRRangeTest", lr_range_test_step_size=value)
    for kind in ("warmuplr", "linear", "auto", "", 3, None):
        yield scheduler(kind)
    for stage, mode in itertools.product((0, 1, 3), PRECISIONS):
        yield {**scheduler("CosineAnnealingLR", T_max=9), **zero(stage), **mode}
    for value in (0, "2", 2):
        yield scheduler("StepLR", step_size=value)
        yield scheduler("CosineAnnealingLR", T_max=value)
    yield scheduler("StepLR")
    yield scheduler("ExponentialLR", gamma="0.9")
    yield scheduler("LambdaLR", lr_lambda=1)
    yield scheduler("ReduceLROnPlateau")
    yield {"scheduler": {"params": {"warmup_num_steps": 0}}}


def late_cases():
    for group in (raw_values, precision, zero_settings, optimizers, schedulers):
        for case in group():
            yield {"train_micro_batch_size_per_gpu": 2, **case}
