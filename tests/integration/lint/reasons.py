"""Why each error rule's failing example fails, in the words of DeepSpeed or of its front end."""

NO_KERNEL = "This op had not been implemented on CPU backend"
_NOT_PERMITTED = "\n  Extra inputs are not permitted"
_STRING_AS_CLIPPING = "'>' not supported between instances of 'str' and 'float'"

REASONS = {
    "accelerate-conflict": "When using `deepspeed_config_file`, the following accelerate config variables",
    "accelerate-key": "had unknown keys (['mixed_precison'])",
    "accelerate-value": "'bool' object has no attribute 'lower'",
    "auto-value": _STRING_AS_CLIPPING,
    "autocast": "Failed to import lower precision safe module Linear",
    "batch-mismatch": "train_batch_size is not equal to micro_batch_per_gpu * gradient_acc_step * world_size",
    "batch-size": "Either train_batch_size or train_micro_batch_size_per_gpu needs to be provided",
    "bucket-size": "allgather_bucket_size must be a multiple of nccl_start_alignment_factor",
    "dtype-mismatch": "unsupported mix of model_dtype=torch.bfloat16 and grad_accum_dtype=torch.float32",
    "duplicate-key": "Duplicate keys in DeepSpeed config: ['train_batch_size']",
    "feature-value": "block_size must be 0 or one of (32, 64, 128, 256)",
    "fp16-and-bf16": "bfloat16 and fp16 modes cannot be simultaneously enabled",
    "frontend-value": "ds fp16.enabled=false vs hf fp16",
    "guard-settings": "ds_guard.on_nonfinite: Input should be",
    "incompatible-features": "gradient_allreduce_op='sum' is not supported with ZeRO stage 3",
    "initial-scale-power": "OverflowError: int too big to convert",
    "invalid-choice": "offload_optimizer.device\n  Input should be 'none', 'cpu' or 'nvme'",
    "lamb-loss-scale": "lamb optimizer requires dynamic loss scaling",
    "legacy-stage1": "The deprecated version of ZeRO Stage 1 is not supported",
    "lightning-key": "Do not set `gradient_accumulation_steps` in the DeepSpeed config",
    "loss-scale": "fp16.loss_scale must be >= 0",
    "loss-scale-window": "fp16.loss_scale_window must be > 0",
    "master-weights": "Master weights feature requires ZeRO-2 Offload with DeepSpeedCPUAdam",
    "max-grad-norm": "'max_grad_norm' is not supported as an optimizer parameter",
    "min-loss-scale": "fp16.min_loss_scale must be > 0",
    "misplaced-key": "gradient_clipping" + _NOT_PERMITTED,
    "missing-setting": "Dynamic batching is enabled, so max_tokens must be specified",
    "missing-zero-block": "Please specify the ZeRO optimization config",
    "newer-key": "compute_grad_norm" + _NOT_PERMITTED,
    "nvme-offload": '"nvme_path" in DeepSpeed Config cannot be None',
    "optimizer-parameter": "got an unexpected keyword argument 'learning_rate'",
    "optimizer-type": "FusedAdam is not a supported DeepSpeed Optimizer",
    "optimizer-value": "'<=' not supported between instances of 'float' and 'str'",
    "optimizer-with-zero": "You are using an untested ZeRO Optimizer",
    "out-of-range": "ZeroDivisionError: integer",
    "parallel-size": "Mesh should not be bigger than default world size",
    "partial-offload": "Partial offloading only supported for ZeRO Stage 3",
    "placeholder": _STRING_AS_CLIPPING,
    "reduce-scatter": "pre-scale gradients is not yet supported with ZeRO-2 with reduce scatter enabled",
    "removed-key": "NVIDIA Apex AMP integration has been removed",
    "repeated-setting": "Cannot provide deprecated parameter 'stage3_gather_fp16_weights_on_model_save'",
    "scheduler-parameter": "missing 1 required positional argument: 'total_num_steps'",
    "scheduler-type": "DeepSpeed does not recognize LR scheduler linear",
    "scheduler-value": "warmup_num_steps must be a positive integer",
    "strict-json": "JSONDecodeError",
    "syntax": "HjsonDecodeError: Bad key name (eof)",
    "unknown-key": "overlap_com" + _NOT_PERMITTED,
    "wrong-type": _STRING_AS_CLIPPING,
}


def assert_outcome(failure, reason):
    """The run failed for this reason; or, if the reason is None, it did not fail."""
    if reason is None:
        assert failure is None, f"failed with: {failure}"
    else:
        assert failure is not None, f"did not fail with: {reason}"
        assert reason in failure, f"failed with: {failure}\nand not with: {reason}"
