import os

# Every rank and launcher takes the path that GPUs take, unless a test asks for the CPU's kernel.
os.environ.setdefault("DS_GUARD_FUSED_KERNEL", "1")
