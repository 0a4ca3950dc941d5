"""What a back end provides, and what `Session` and `Trainer` give it."""

import dataclasses
import math
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Protocol, Sequence

import numpy as np

from ..errors import SessionError
from ..ir.program import Program
from ..model import Model
from ..optimizers import Optimizer
from ..storage import PathLike
from .ranks import Ranks
from .state import State

Arrays = Dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `Session` and `Trainer` for back ends. Each reads those that apply to it."""

    providers: Optional[Sequence[Any]] = None
    threads: Optional[int] = None
    cache: Optional[PathLike] = None
    executable: Optional[PathLike] = None
    progress: Optional[bool] = None
    replicas: int = 1
    #: The shapes of the inputs that must be fed, where all are known before the first run.
    shapes: Optional[Dict[str, List[int]]] = None
    #: The processes that train together; None for a `Session`.
    ranks: Optional[Ranks] = None
    #: Whether to read the weights where they lie, though a copy could be laid out for speed.
    shares_weights: bool = False
    #: How many IPUs each replica's pipeline takes.
    ipus: int = 1
    ipu_options: Optional[Mapping[str, Any]] = None
    #: Of the random numbers that the device draws.
    seed: Optional[int] = None
    #: The name of a row of the registry.
    runtime: Optional[str] = None
    #: Of products and convolutions. Graphs come with casts to float16, and with none to bfloat16.
    precision: Optional[str] = None


class Device:
    """Runs models until it is released. `reason` says why it was chosen."""

    def __init__(self, name: str, reason: str, replicas: int = 1) -> None:
        self.name, self.reason = name, reason
        #: How many micro-batches this process runs at once.
        self.replicas = replicas
        #: How many micro-batches keep each replica's pipeline busy.
        self.depth = 1
        #: How many training steps it takes at once, all at one learning rate.
        self.steps_per_call = 1
        #: What `runtime=` calls its back end, which the registry fills in.
        self.runtime: Optional[str] = None
        #: The target for which a training step is spelled; None for the default.
        self.target: Optional[str] = None
        self.is_released = False

    def release(self) -> None:
        self.is_released = True


class UnavailableError(SessionError):
    """A back end's reason for passing "auto" on to the next."""


class Executable(Protocol):
    """A compiled model, which owns its buffers."""

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str]) -> Arrays:
        """Computes these outputs as new arrays, in the model's declared types."""


class GradientModel(NamedTuple):
    """One micro-batch's forward and backward pass. The state's `model_arrays` are its inputs."""

    model: Model
    #: The names of its outputs: the loss, and each weight's gradient and statistic's next value.
    loss: str
    gradients: Dict[str, str]
    statistics: Dict[str, str]


class GradientProgram(NamedTuple):
    """The same before its composite ops are spelled, with the state among its weights."""

    program: Program
    loss: str
    gradients: Dict[str, str]
    statistics: Dict[str, str]
    #: The input by which the gradients are scaled, if they are.
    loss_scale: Optional[str]


class Group(NamedTuple):
    """Weights that are updated with settings of their own."""

    weights: Sequence[str]
    #: The run's optimiser, but for its `lr` and `weight_decay`.
    optimizer: Optimizer


class StepGraphs(Protocol):
    """Builds what a stepper compiles. The update is the stepper's own."""

    #: Updates the weights that are in none of `groups`, which do not overlap.
    optimizer: Optimizer
    groups: Sequence[Group]
    clip_norm: Optional[float]
    #: The input that weighs a micro-batch's losses. Zeros there leave the micro-batch out.
    shares: str

    def gradient_model(self, keeps_shapes: bool = True) -> GradientModel:
        """Builds the gradients of the loss times its scale.

        Without `keeps_shapes` a gradient may have any fixed shape, if that saves a copy.
        """

    def gradient_program(self, state: State) -> GradientProgram:
        """Builds those gradients for a back end that lowers them itself."""


class StepInput(NamedTuple):
    #: Those of this process, which may have none. Their gradients are summed.
    micro_batches: Sequence[Arrays]
    lr: float
    loss_scale: float
    #: The learning rate of each of `StepGraphs.groups` at this step.
    group_lrs: Sequence[float] = ()


class StepResult(NamedTuple):
    loss: float
    #: Of the gradient, without the loss scale and before clipping. A device that would have to
    #: do more work for it may give None, but gives infinity for an overflow.
    norm: Optional[float]

    @property
    def is_applied(self) -> bool:
        """Whether the step changed the state, as it does only if both numbers are finite."""
        return math.isfinite(self.loss) and math.isfinite(self.norm or 0)


class Stepper(Protocol):
    """Takes training steps. It owns the weights, the gradients and the optimiser's state."""

    #: Whether all micro-batches need one shape. The graphs then have it from the first `run` on.
    needs_static_shapes: bool

    def run(self, steps: Sequence[StepInput]) -> List[StepResult]:
        """Takes the steps in order, perhaps in one call. It may stop after one that is not applied."""

    def read_state(self) -> State:
        """Gives the state on the host, in arrays that the next step may change."""

    def write_state(self) -> None:
        """Continues from what the caller has written into the result of `read_state`."""


class Backend(Protocol):
    """The functions of a back end's module, which a row of `registry.BACKENDS` names."""

    def open_device(self, wanted: str, model: Model, options: Options) -> Device:
        """Opens one of its row's devices, or its best for "auto", or raises `UnavailableError`."""

    def compile_model(self, model: Model, device: Any, options: Options) -> Executable:
        """Compiles any model for a device from `open_device`."""

    def make_stepper(
        self, graphs: StepGraphs, state: State, device: Any, options: Options
    ) -> Stepper:
        """Makes a stepper that takes `state` over. Frozen weights are the graphs' initializers."""
