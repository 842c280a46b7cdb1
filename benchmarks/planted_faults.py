"""Realistic causes of NaN, planted in a tiny Llama. Every run also has a -inf attention mask and masked
logits, which must never take the blame. Unless a fault says otherwise, it is in row 2 on rank 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

ROWS, TOKENS, HIDDEN, VOCABULARY = 4, 6, 16, 40
BAD_ROW = 2
PADDING, RARE, BANNED = 0, 1, VOCABULARY - 1
FIRST_LAYER = "model.layers.0"
Batch = dict[str, Tensor]


def tiny_llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        pad_token_id=PADDING,
        use_cache=False,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config).train()


def clean_batch(seed: int, dtype: torch.dtype) -> Batch:
    generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    tokens = torch.randint(RARE + 1, BANNED, (ROWS, TOKENS), generator=generator)
    mask = torch.full((TOKENS, TOKENS), -math.inf, dtype=dtype).triu(1).repeat(ROWS, 1, 1, 1)
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}


def own_loss(model: Any, batch: Batch) -> Tensor:
    return model(**batch).loss


def _token_losses(model: Any, batch: Batch) -> Tensor:
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    targets = batch["input_ids"][:, 1:]
    return cross_entropy(logits[:, :-1].float().transpose(1, 2), targets, reduction="none")


def _mean_by_row(model: Any, batch: Batch) -> Tensor:
    supervised = batch["labels"][:, 1:].ne(-100)
    return ((_token_losses(model, batch) * supervised).sum(1) / supervised.sum(1)).mean()


def _log_likelihood_by_row(model: Any, batch: Batch) -> Tensor:
    likelihood = (-_token_losses(model, batch)).exp() * batch["labels"][:, 1:].ne(-100)
    return -likelihood.mean(1).log().mean()


def _put(token: int) -> Callable[[Batch], Any]:
    return lambda batch: batch["input_ids"][BAD_ROW, 3].fill_(token)


def _features(value: float) -> Callable[[Batch], None]:
    def poison(batch: Batch) -> None:
        features = torch.randn(*batch.pop("input_ids").shape, HIDDEN).to(batch["attention_mask"].dtype)
        features[BAD_ROW, 1, 5] = value
        batch["inputs_embeds"] = features

    return poison


def _outlier_channel(size: float) -> Callable[[Any], None]:
    """Only the rare token uses channel 0, which the first MLP amplifies."""

    @torch.no_grad()
    def plant(model: Any) -> None:
        layer = model.model.layers[0]
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[RARE, 0] = 1
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.gate_proj.weight[:, 0] = layer.mlp.up_proj.weight[:, 0] = size

    return plant


class Formula(nn.Module):
    def __init__(self, formula: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.formula = formula

    def forward(self, x: Tensor) -> Tensor:
        return self.formula(x)


def _first_norm(formula: Callable[[Tensor], Tensor]) -> Callable[[Any], None]:
    def plant(model: Any) -> None:
        model.model.layers[0].input_layernorm = Formula(formula)
        # A zero vector that is trained, as in models that name no padding index.
        model.model.embed_tokens.padding_idx = None

    return plant


def _handwritten_sigmoid(model: Any) -> None:
    _outlier_channel(100)(model)
    model.model.layers[0].mlp.act_fn = Formula(lambda x: x * x.exp() / (1 + x.exp()))


class FaultyKernel(torch.autograd.Function):
    """Its backward divides by the input, where the product rule would do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x, x * x)
        return x * x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, square = ctx.saved_tensors
        return gradient * 2 * square / x


@torch.no_grad()
def _corrupt_weight(model: Any) -> None:
    weight = model.model.layers[1].mlp.up_proj.weight
    getattr(weight, "ds_tensor", weight).data.view(-1)[3] = math.nan


def _flip_one_bit(model: Any) -> None:
    def flip(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        handle.remove()
        mask = torch.zeros_like(output, dtype=torch.int32)
        mask[BAD_ROW, 0, 0] = 0x7F800000
        return output + ((output.detach().view(torch.int32) | mask).view(torch.float32) - output.detach())

    handle = model.model.layers[1].self_attn.v_proj.register_forward_hook(flip)


def _ban_one_token(_module: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
    return logits.index_fill(-1, torch.tensor(BANNED, device=logits.device), -math.inf)


def _nothing(_: Any) -> None:
    pass


@dataclass
class Fault:
    name: str
    phase: str | None
    module: str | None = None
    samples: list[int] = field(default_factory=lambda: [BAD_ROW])
    prepare: Callable = _nothing
    """Changes the model on every rank, before training."""
    poison: Callable = _nothing
    """Changes the faulty batch."""
    strike: Callable = _nothing
    """Changes the model on the faulty rank, just before that batch."""
    loss: Callable = own_loss
    precision: str = "fp32"
    kind: str = "gradient"

    def build(self, reentrant: bool | None = None) -> nn.Module:
        """With activation checkpointing, unless `reentrant` is None."""
        model = tiny_llama()
        model.lm_head.register_forward_hook(_ban_one_token)
        self.prepare(model)
        if reentrant is not None:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
        return model

    def batch(self, model: Any, seed: int, faulty: bool) -> Batch:
        batch = clean_batch(seed, torch.half if self.precision == "fp16" else torch.float)
        if faulty:
            self.poison(batch)
            self.strike(model)
        return batch


def _norm(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True).sqrt()


FIRST_NORM = f"{FIRST_LAYER}.input_layernorm"
FAULTS = [
    Fault("NaN in precomputed features", "input", poison=_features(math.nan)),
    Fault("-inf in precomputed features", "input", poison=_features(-math.inf)),
    Fault(
        "fp16 activation overflow",
        "forward",
        f"{FIRST_LAYER}.mlp",
        prepare=_outlier_channel(100),
        poison=_put(RARE),
        precision="fp16",
    ),
    Fault(
        "fully masked attention row",
        "forward",
        f"{FIRST_LAYER}.self_attn",
        poison=lambda batch: batch["attention_mask"][BAD_ROW, :, 0].fill_(-math.inf),
    ),
    Fault(
        "exp overflow in an activation",
        "forward",
        f"{FIRST_LAYER}.mlp.act_fn",
        prepare=_handwritten_sigmoid,
        poison=_put(RARE),
    ),
    Fault(
        "norm without epsilon",
        "forward",
        FIRST_NORM,
        prepare=_first_norm(lambda x: x / _norm(x)),
        poison=_put(PADDING),
    ),
    Fault("corrupt weight", "forward", "model.layers.1.mlp.up_proj", [], strike=_corrupt_weight),
    Fault(
        "log of zero in the loss",
        "loss",
        poison=lambda batch: batch["labels"][BAD_ROW].fill_(-100),
        loss=_log_likelihood_by_row,
    ),
    Fault(
        "division by zero in the loss",
        "loss",
        poison=lambda batch: batch["labels"][BAD_ROW].fill_(-100),
        loss=_mean_by_row,
    ),
    Fault(
        "every label masked", "loss", None, [], poison=lambda batch: batch["labels"].fill_(-100), kind="loss"
    ),
    Fault(
        "label on a masked logit",
        "loss",
        None,
        [],
        poison=lambda batch: batch["labels"][BAD_ROW, 3].fill_(BANNED),
        kind="loss",
    ),
    Fault(
        "square root at zero",
        "backward",
        FIRST_NORM,
        prepare=_first_norm(lambda x: x / (_norm(x) + 1e-6)),
        poison=_put(PADDING),
    ),
    Fault(
        "log hidden by torch.where",
        "backward",
        FIRST_NORM,
        prepare=_first_norm(lambda x: torch.where(x != 0, x.square().log(), 0)),
        poison=_put(PADDING),
    ),
    Fault(
        "faulty backward kernel",
        "backward",
        FIRST_NORM,
        prepare=_first_norm(FaultyKernel.apply),
        poison=_put(PADDING),
    ),
    Fault("one-off bit flip", None, None, [], strike=_flip_one_bit),
]
BY_NAME = {fault.name: fault for fault in FAULTS}


def step_through(engine: Any, fault: Fault, is_faulty: bool = True) -> None:
    """One step of two micro-batches, with the fault in the second."""
    for number in (1, 2):
        strikes = is_faulty and number == 2
        batch = fault.batch(engine.module, number, faulty=strikes and dist.get_rank() == 1)
        if strikes and dist.get_rank() == 0 and "features" in fault.name:
            # ZeRO needs every rank to run the same modules.
            batch["inputs_embeds"] = torch.ones(*batch.pop("input_ids").shape, HIDDEN)
        batch = {name: value.to(engine.device) for name, value in batch.items()}
        engine.backward(fault.loss(engine, batch))
        engine.step()
