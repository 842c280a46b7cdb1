from examples.cpu_setup import prepare_deepspeed

__all__ = ["prepare_deepspeed"]
