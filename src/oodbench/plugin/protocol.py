"""How a benchmark is trained: the `train` settings, and the defaults that a dataset brings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from oodbench.plugin.settings import SMALL_IMAGES, OnlyWith, Search, Settings, Under
from oodbench.util.errors import UserError

MAX_STEPS = 50_000_000
MAX_BATCH = 262_144

_BatchSize = Annotated[
    Annotated[int, Field(gt=0, le=MAX_BATCH)] | Literal["full"],
    Under("domainbed", search=Search(8, 45, log=True), default=32, per_domain=True),
    Under("domainbed", search=Search(8, 31, log=True), per_domain=True, on=["domain-net"]),
    Under(
        "domainbed", search=Search(8, 511, log=True), default=64, per_domain=True, on=SMALL_IMAGES
    ),
]
# Naganuma et al. search these two, but do not publish their ranges.
_DecayRate = Annotated[float, Under("optimizer-study", search=Search(1e-3, 1e-1, log=True))]
_DecayAt = Annotated[float, Under("optimizer-study", search=Search(0.5, 1))]


class Train(Settings):
    """Settings of the training loop, which cross with every optimizer and algorithm."""

    steps: Annotated[int, Field(gt=0, le=MAX_STEPS)] | None = None
    """Updates per stage. Replaces `epochs`."""
    epochs: Annotated[float, Field(gt=0, le=MAX_STEPS)] = 1.0
    """Passes over the training rows, where `steps` is not given."""
    batch_size: _BatchSize = 64
    """Rows per update, all environments together."""
    micro_batch: NonNegativeInt = 0
    """Accumulate gradients over passes of this many rows; 0 is one pass."""
    balance: bool = True
    """ERM draws equally from each environment, with replacement; false shuffles epochs."""
    envs_per_batch: NonNegativeInt = 0
    """Environments drawn for each balanced batch; 0 is all of them."""
    eval_every: PositiveInt | Literal["epoch"] = 100
    """Steps between checkpoints. The last step is always one."""
    train_sample: PositiveInt = 1024
    """Size of the fixed sample that training accuracy is measured on."""
    schedule: Literal["constant", "decay", "linear", "cosine"] = "constant"
    """Shape of the learning rate. `linear` and `cosine` fall to 0."""
    decay_rate: Annotated[_DecayRate, Field(gt=0, le=1), OnlyWith(schedule="decay")] = 0.1
    """ρ: what `decay` multiplies the learning rate by."""
    decay_at: Annotated[_DecayAt, Field(ge=0, le=1), OnlyWith(schedule="decay")] = 0.5
    """δ: the share of training after which `decay` does so."""
    warmup: NonNegativeFloat = 0.0
    """The rate first rises linearly over this share of the steps or, from 1, this many steps."""
    head_lr: PositiveFloat = 1.0
    """The head's learning rate, as a multiple of the optimizer's."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer's learning rate, as a multiple of the rate of the layer after it."""
    augment: Literal["auto", "none", "flip", "crop", "domainbed"] = "auto"
    """How training images are varied. `auto` is the dataset's own way."""
    clip: NonNegativeFloat = 0.0
    """Largest gradient norm; 0 does not clip."""
    l2: NonNegativeFloat = 0.0
    """Weight of a loss term Σθ². Unlike weight decay, it is rescaled along with a penalty."""
    average: Literal["none", "ema", "swad"] = "none"
    """Evaluate an average of the weights in place of the latest ones."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] = 0.999
    """Share of the moving average that each step keeps."""
    swad_tolerance: Annotated[float, Field(ge=1)] = 1.3
    """SWAD stops once validation loss stays above this multiple of its valley's."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the device has it and, on a CPU, an image or text model is large enough
    to gain; fp16 with loss scaling on older GPUs; otherwise fp32."""
    compile: bool | Literal["auto"] = "auto"
    """Use `torch.compile`. `auto` does so on a GPU, from 1,000 steps, except on text."""

    def steps_per_epoch(self, rows: int) -> int:
        return 1 if self.batch_size == "full" else math.ceil(rows / self.batch_size)

    def total_steps(self, rows: int) -> int:
        """Return the length of a stage that trains on this many rows."""
        steps = self.steps or max(1, round(self.epochs * self.steps_per_epoch(rows)))
        if steps > MAX_STEPS:
            raise UserError(f"train.epochs makes {steps:,} steps. The limit is {MAX_STEPS:,}.")
        return steps

    def is_checkpoint(self, step: int, rows: int) -> bool:
        """Tell whether evaluation follows update `step`, counted from 0 as in DomainBed."""
        if step == self.total_steps(rows) - 1:
            return True
        if self.eval_every == "epoch":
            return (step + 1) % self.steps_per_epoch(rows) == 0
        return step % self.eval_every == 0

    def lr_factor(self, step: int, total: int) -> float:
        """Return the multiple of the optimizer's learning rate that update `step` uses."""
        rising = round(self.warmup * total if self.warmup < 1 else self.warmup)
        if step < rising:
            return (step + 1) / rising
        match self.schedule:
            case "constant":
                return 1.0
            case "decay":
                return self.decay_rate if step / total >= self.decay_at else 1.0
            case "linear":
                return 1 - (step - rising) / (total - rising)
            case "cosine":
                return (1 + math.cos(math.pi * (step - rising) / (total - rising))) / 2


@dataclass(frozen=True)
class Protocol:
    """What a dataset's name alone means. A spec's own settings are merged over these."""

    model: Mapping[str, Any]
    """The model's entry, as a spec would write it."""
    train: Mapping[str, Any]
    test: str = "each"
    """The domain held out, for a dataset that has domains."""
    batch_per_domain: int | None = None
    """Sets `train.batch_size` to this many rows for each training domain."""
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Other plugins' defaults, by name: `{"adam": {"lr": 5e-5}}`. A range slides to hold one."""
    when_frozen: Mapping[str, Mapping[str, Any]] | None = None
    """Replaces `defaults` and `ranges` for a frozen model, whose head needs a higher rate."""
    when_searching: Mapping[str, Any] = field(default_factory=dict)
    """The dataset's own defaults under a search, such as a share held out for validation."""
    ranges: Mapping[str, Mapping[str, Search]] = field(default_factory=dict)
    """Ranges of other plugins, or of "train": `{"adam": {"lr": Search(1e-6, 1e-4, log=True)}}`."""

    def __post_init__(self) -> None:
        if isinstance(self.model, str):  # a spec's short form
            object.__setattr__(self, "model", {"name": self.model})
