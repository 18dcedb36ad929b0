"""The protocol that every runtime implements: a `Backend` finds `Lane`s, and a lane can wait."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar, Literal

from gpunb._analysis.evidence import LaunchCost
from gpunb._analysis.outputs import Values
from gpunb._analysis.spans import Span

Setting = str | int | float | bool | None
Kind = Literal["CPU", "GPU", "accelerator"]

# Several times the last-level cache of any current GPU (50 MB on an H100, 256 MB on an MI300).
FLUSH_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Device:
    """A device by its name for `on=`, or a runtime that cannot be used, with reason and cure."""

    name: str
    backend: str
    kind: Kind | None = None
    model: str = ""
    reason: str | None = None
    cure: str | None = None

    @property
    def usable(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}: {self.model})" if self.usable else self.name


class Unknown(Exception):
    """A figure cannot be known. The message says why."""


class Depth(IntEnum):
    """How closely a call is watched. Each level slows it more than the one before."""

    LAUNCHES = 1
    OPERATORS = 2
    PROFILE = 3


@dataclass
class Activity:
    """What the backends saw of one watched call."""

    depth: Depth
    open: bool = True  # cleared when the call returns: gpunb's own wait is not the code's
    lanes: dict[Hashable, Lane] = field(default_factory=dict)
    on_return: list[Callable[[], Iterable[Lane]]] = field(default_factory=list)  # more lanes
    launches: Counter[Hashable] = field(default_factory=Counter)
    events: dict[Hashable, list[Any]] = field(default_factory=dict)
    syncs: list[str] = field(default_factory=list)
    blocked: list[float] = field(default_factory=list)  # how long each took, where that is known
    operators: int = 0
    # Filled at `Depth.PROFILE` only. Times are on the clock of `time.perf_counter`.
    spans: list[Span] = field(default_factory=list)
    torch_trace: tuple[Any, float] | None = None  # the trace, and when its marker began
    peak_memory: int | None = None
    notes: list[str] = field(default_factory=list)


# The name of the span that ties a torch trace to the host's clock.
TRACE_MARKER = "gpunb.profile"


class CompileLog:
    """Compiles as runtimes report them, until the sampler takes them after a call."""

    def __init__(self) -> None:
        self.pending: list[Compiled] = []
        self.polls: list[Callable[[], None]] = []  # for runtimes that count, and do not call back


@dataclass(frozen=True)
class Compiled:
    """`cached` is asked after the call, so that finding out is not timed."""

    runtime: str
    start: float
    end: float
    cached: Callable[[], bool | None]


class Lane:
    """Something that work is queued on: a queue, or a device with all its streams."""

    key: Hashable
    device: Device
    launches_are_seen = False  # whether `Backend.watch` reports each launch on it

    def wait(self, result: object = None) -> None:
        """Return when all work queued so far has ended. `result` is what the call returned."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Do any slow set-up that `wait` needs. Called outside timed calls."""

    def mark(self) -> Any:
        """Queue a time stamp, if that is how this device's clock is read."""

    def device_time(self, start: Any, end: Any, activity: Activity) -> float:
        """The duration of a finished call's work, by the device's clock."""
        raise Unknown(f"{self.device.backend} does not expose the device's clock")

    def launch_cost(self) -> LaunchCost | None:
        return None

    def memory(self) -> int | None:
        """Bytes in use on the device."""
        return None

    def flusher(self) -> Callable[[], object]:
        """A function that queues enough writes to empty a GPU's cache."""
        raise NotImplementedError

    def environment(self) -> dict[str, Setting]:
        return {}


@dataclass(frozen=True)
class Array:
    """Access to a framework's array through the host. `write` is `None` if it is immutable."""

    nbytes: int
    read: Callable[[], Values]
    write: Callable[[Values], None] | None


class Backend:
    """One runtime. Only `devices` may import it; the rest is called once the user has."""

    name: ClassVar[str]
    module_name: ClassVar[str]
    install: ClassVar[str]  # the cure when the module is missing
    variables: ClassVar[Sequence[str]] = ()  # settings in the environment; never paths

    @property
    def module(self) -> Any:
        return sys.modules[self.module_name]

    def loaded(self) -> bool:
        module = sys.modules.get(self.module_name)
        return module is not None and not getattr(module.__spec__, "_initializing", False)

    def started(self) -> bool:
        """Whether listing devices here would start nothing that the user has not."""
        return self.loaded()

    def devices(self) -> list[Device]:
        raise NotImplementedError

    def queue_types(self) -> tuple[type, ...]:
        """Types whose live instances `lanes` needs, because the runtime keeps no list of them."""
        return ()

    def lanes(self, queues: Sequence[Any]) -> Iterable[Lane]:
        """Every lane that the user has started."""
        return ()

    def lanes_of(self, value: Any) -> Iterable[Lane]:
        """The lanes behind a queue, a stream or an array of this runtime."""
        return ()

    def name_of(self, value: Any) -> str | None:
        """gpunb's name for one of this runtime's device objects."""
        return None

    def array(self, value: Any) -> Array | None:
        return None

    def watch(self, activity: Activity, hooks: ExitStack) -> None:
        """Hook the launch path for one call. `hooks` is closed once its work has ended."""

    def listen(self, log: CompileLog, hooks: ExitStack) -> None:
        """Report compiles. This stays on for a whole run, so it must not touch the launch path."""

    def operator_cost(self) -> LaunchCost | None:
        """The cost of an empty operator on the host, if `watch` counts operators."""
        return None

    def environment(self) -> dict[str, Setting]:
        return {self.module_name: str(self.module.__version__)}

    def private_caches(self, folder: Path) -> Mapping[str, str]:
        """Environment variables that keep a new process's compile caches under `folder`."""
        return {}
