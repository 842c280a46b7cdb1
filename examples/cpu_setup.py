"""What DeepSpeed needs to train on a CPU without building any kernel."""

from types import ModuleType


def prepare_deepspeed() -> ModuleType:
    import deepspeed
    import torch
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        accelerator.is_fp16_supported = lambda: True
        accelerator.supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]
    return deepspeed
