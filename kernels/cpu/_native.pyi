"""Declares the C++ extension in csrc/.

A function that takes a `Stream` runs a kernel on it, and writes its results into the arrays that come last.
kernels/device.py describes the operations. `experts` and `weights` together are a `Routing`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.router_config import Router
from rapidmoe.shm._native import Mailbox, Tray

_Array: TypeAlias = NDArray[Any]

PANEL_ROWS: int  # This many rows of a quantized matrix are interleaved in memory (panels.py).
SEARCH_ROWS: int  # `search` takes a multiple of this many rows.

class Graph:
    """Holds recorded kernel calls, which it replays without running Python between them."""

    def replay(self) -> None: ...

class Stream:
    """Holds a thread pool, one instruction set's kernels and scratch memory. One thread may use it at a time."""

    # `own_cores` says that nothing else needs these cores, so that the threads may spin while they wait.
    def __init__(self, instruction_set: str, threads: int, own_cores: bool) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    # These two count the parallel loops that the pool has divided among its threads so far, and their iterations.
    @property
    def jobs(self) -> int: ...
    @property
    def tasks(self) -> int: ...
    def pin(self, cpus: Sequence[int], /) -> bool:
        """Pins thread n to cpus[n], where thread 0 is the caller. Returns whether every pin was allowed."""

    def add_graph_memory(self, array: NDArray[Any], /) -> None: ...
    def start_recording(self) -> None:
        """Has later kernel calls recorded instead of run, until `stop_recording`."""

    def stop_recording(self) -> Graph: ...

class CodedExperts:
    """Points to a layer's experts in the `neuron` recipe's codes. It keeps their arrays alive."""

    planes: list[_Array]
    def __init__(
        self, codebook: _Array, gate_up: _Array, gate_up_scales: _Array, down: _Array, down_scales: _Array, hidden: int
    ) -> None: ...
    @property
    def width(self) -> int: ...
    @property
    def hidden(self) -> int: ...

class QuantType:
    """Describes a ggml quant type that the kernels read."""

    @property
    def id(self) -> int: ...
    @property
    def block_weights(self) -> int: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def table_words(self) -> int: ...
    @property
    def has_row_scales(self) -> bool: ...

class BlockMatrices:
    """Points to one matrix, or to one for each expert, in panels of 16 interleaved rows."""

    # `kind` is the type's number in GGUF. `table` is its lookup table, or None if it has none.
    def __init__(self, kind: int, rows: int, columns: int, panels: _Array, table: _Array | None) -> None: ...
    @property
    def kind(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def panels(self) -> _Array:
        """Returns the memory, as uint32 [matrices, panels, words of a panel]."""

    def write(self, matrix: int, first_row: int, words: _Array, scales: _Array) -> None:
        """Copies planes into one of the matrices, from `first_row` on. It releases the GIL."""

    def read(self, matrix: int, rows: Sequence[int], words: _Array, scales: _Array) -> None:
        """Copies these rows of one of the matrices out into planes."""

class BlockExperts:
    """Points to a layer's experts in ggml quant types."""

    stacks: list[BlockMatrices]  # These are gate, up and down.
    def __init__(self, gate: BlockMatrices, up: BlockMatrices, down: BlockMatrices) -> None: ...
    @property
    def width(self) -> int: ...
    @property
    def hidden(self) -> int: ...

_Experts: TypeAlias = CodedExperts | BlockExperts

class TernaryGrid:
    """Holds the patterns of eight ternary weights that IQ1_M can store."""

    def __init__(self, grid: _Array, /) -> None: ...

class Refiner:
    """Answers the requests in its mailboxes, from the experts that it has been given for each layer."""

    # `slice` is its index among the CPU workers that share a mailbox. It holds the neurons from `first_neuron` on.
    def __init__(self, stream: Stream, slice: int = 0, first_neuron: int = 0) -> None: ...
    # `residuals` has a stage for each depth, and `bases` is None if the layer has no misses. Only misses use `noise`
    # and `gain`, which `ExpertOps.score_vectors` explains. An `activation` of None is plain SwiGLU. `biases`
    # [experts, 2, width] are those of the bases' gate and up, and are copied.
    def add_layer(
        self,
        layer: int,
        residuals: tuple[_Experts, ...],
        bases: _Experts | None = None,
        noise: float = 0,
        gain: float = 1,
        activation: Activation | None = None,
        biases: _Array | None = None,
    ) -> None: ...
    def add_mailbox(self, mailbox: Mailbox, /) -> None: ...
    def serve(self, idle_s: float) -> None:
        """Answers requests as they come, and returns once none has come or been expected for `idle_s`."""

    # It is true while a request is being answered, or a step's request is waiting. Another thread may read it.
    @property
    def busy(self) -> bool: ...
    @property
    def answered(self) -> int: ...
    @property
    def overtakes(self) -> int:
        """Returns the number of urgent requests that were answered in the middle of another."""

def instruction_sets() -> list[str]: ...
def quant_types() -> list[QuantType]: ...
def read_through(stream: Stream, words: _Array, /) -> int:
    """Reads an array of uint32 on every thread and returns its sum, to measure the memory's bandwidth."""

def linear(stream: Stream, x: _Array, parts: Sequence[BlockMatrices], out: _Array, /) -> None: ...
def rms_norm(stream: Stream, x: _Array, weight: _Array, eps: float, out: _Array, /) -> None: ...
def layer_norm(stream: Stream, x: _Array, weight: _Array, bias: _Array, eps: float, out: _Array, /) -> None: ...
def add(stream: Stream, x: _Array, y: _Array, scale: float, out: _Array, /) -> None: ...
def hyper_connect(
    stream: Stream,
    streams: _Array,
    projection: _Array,
    scales: _Array,
    bias: _Array,
    norm: _Array,
    norm_eps: float,
    eps: float,
    sinkhorn_rounds: int,
    x: _Array,
    write_weights: _Array | None,
    mix: _Array | None,
) -> None: ...
def stream_gates(stream: Stream, x: _Array, scale: float, low_rank: _Array, write_weights: _Array, /) -> None: ...
def average_streams(stream: Stream, streams: _Array, gates: _Array | None, out: _Array, /) -> None: ...
def write_streams(
    stream: Stream, streams: _Array, y: _Array, weights: _Array, mix: _Array | None, scale: float, out: _Array, /
) -> None: ...
def gate(stream: Stream, y: _Array, x: _Array, vector: _Array, out: _Array, /) -> None: ...
def similarity_gate(stream: Stream, y: _Array, queries: _Array, keys: _Array, out: _Array, /) -> None: ...
def rotate(stream: Stream, x: _Array, signs: _Array, inverse: bool, out: _Array, /) -> None: ...
def rope(
    stream: Stream,
    x: _Array,
    positions: _Array,
    frequencies: _Array,
    gain: float,
    trailing_neighbours: bool,
    lag: int,
    out: _Array,
    /,
) -> None: ...
def attention(
    stream: Stream,
    q: _Array,
    k: _Array,
    v: _Array,
    cache: _Array,
    positions: _Array,
    sequences: _Array,
    tables: _Array,
    scale: float,
    sinks: _Array | None,
    out: _Array,
    /,
) -> None: ...
def latent_attention(
    stream: Stream,
    q: _Array,
    q_rope: _Array | None,
    latent: _Array,
    k_rope: _Array | None,
    cache: _Array,
    positions: _Array,
    sequences: _Array,
    tables: _Array,
    scale: float,
    out: _Array,
    /,
) -> None: ...
def sparse_attention(
    stream: Stream,
    q: _Array,
    k: _Array,
    v: _Array,
    cache: _Array,
    positions: _Array,
    sequences: _Array,
    tables: _Array,
    scale: float,
    sinks: _Array | None,
    chosen: _Array,
    group_tokens: int,
    out: _Array,
    /,
) -> None: ...
def sparse_latent_attention(
    stream: Stream,
    q: _Array,
    q_rope: _Array | None,
    latent: _Array,
    k_rope: _Array | None,
    cache: _Array,
    positions: _Array,
    sequences: _Array,
    tables: _Array,
    scale: float,
    chosen: _Array,
    group_tokens: int,
    out: _Array,
    /,
) -> None: ...
def window_attention(
    stream: Stream,
    q: _Array,
    k: _Array,
    v: _Array | None,
    state: _Array,
    positions: _Array,
    sequences: _Array,
    tables: _Array,
    row_starts: _Array,
    read_slots: _Array,
    write_slots: _Array,
    scale: float,
    sinks: _Array | None,
    entries: _Array | None,
    group_tokens: int,
    chosen: _Array | None,
    out: _Array,
) -> None: ...
def pool(
    stream: Stream,
    values: _Array,
    gates: _Array | None,
    bias: _Array | None,
    state: _Array,
    positions: _Array,
    row_starts: _Array,
    read_slots: _Array,
    write_slots: _Array,
    group_tokens: int,
    out: _Array,
) -> None: ...
def append_entries(
    stream: Stream,
    x: _Array,
    entries: _Array,
    group_tokens: int,
    positions: _Array,
    sequences: _Array,
    tables: _Array,
    /,
) -> None: ...
def select_entries(
    stream: Stream,
    q: _Array,
    weights: _Array | None,
    entries: _Array,
    group_tokens: int,
    positions: _Array,
    sequences: _Array,
    tables: _Array,
    out: _Array,
    /,
) -> None: ...
def sigmoid_gate(stream: Stream, y: _Array, gate: _Array, out: _Array, /) -> None: ...
def causal_conv(
    stream: Stream,
    x: _Array,
    weight: _Array,
    dilation: int,
    state: _Array,
    row_starts: _Array,
    read_slots: _Array,
    write_slots: _Array,
    out: _Array,
) -> None: ...
def gated_delta(
    stream: Stream,
    q: _Array,
    k: _Array,
    v: _Array,
    a: _Array,
    b: _Array,
    decay_rate: _Array,
    dt_bias: _Array,
    tiled_heads: bool,
    lower_bound: float | None,
    state: _Array,
    row_starts: _Array,
    read_slots: _Array,
    write_slots: _Array,
    out: _Array,
) -> None: ...
def route(
    stream: Stream,
    x: _Array,
    matrix: _Array,
    bias: _Array,
    preset_experts: _Array | None,
    router: Router,
    experts: _Array,
    weights: _Array,
    /,
) -> None: ...
def kept_neurons(
    stream: Stream,
    x: _Array,
    experts: _Array,
    weights: _Array,
    owners: _Array,
    vectors: _Array,
    biases: _Array | None,
    activation: Activation,
    out: _Array,
    /,
) -> None: ...
def add_gate_up_biases(
    stream: Stream,
    gate: _Array,
    up: _Array,
    experts: _Array,
    weights: _Array,
    biases: _Array,
    gate_out: _Array,
    up_out: _Array,
    /,
) -> None: ...
def add_down_biases(
    stream: Stream, x: _Array, experts: _Array, weights: _Array, biases: _Array, out: _Array, /
) -> None: ...
def base_gate_up(
    stream: Stream, x: _Array, experts: _Array, weights: _Array, base: _Experts, gate: _Array, up: _Array, /
) -> None: ...
def base_down(
    stream: Stream, activations: _Array, experts: _Array, weights: _Array, base: _Experts, out: _Array, /
) -> None: ...
def activate(stream: Stream, gate: _Array, up: _Array, gain: float, activation: Activation, out: _Array, /) -> None: ...
def score_vectors(
    stream: Stream,
    gate: _Array,
    up: _Array,
    experts: _Array,
    weights: _Array,
    base: CodedExperts,
    noise: float,
    gain: float,
    activation: Activation,
    activations: _Array,
    scores: _Array,
    /,
) -> None: ...
def averaged_thresholds(stream: Stream, scores: _Array, thresholds: _Array, out: _Array, /) -> None: ...

# This is the part of `ExpertOps.arbitrate` that follows routing. It writes three arrays [T, K].
def judge_experts(
    stream: Stream, weights: _Array, thresholds: _Array, scores: _Array, critical: _Array, rest: _Array, /
) -> None: ...

# This implements `CpuChannel.submit_refinement`.
def select(
    stream: Stream,
    tray: Tray,
    layer: int,
    urgent: bool,
    x: _Array,
    experts: _Array,
    weights: _Array,
    gate: _Array,
    up: _Array,
    scores: _Array,
    thresholds: _Array,
    stages: int,
    vector_gain: float,
    refined: _Array,
    /,
) -> None: ...

# This implements `PendingRefinement.join`. With a `refiner`, the caller computes the answer itself.
def join(stream: Stream, tray: Tray, refiner: Refiner | None, activations: _Array, out: _Array, /) -> None: ...
def look_up(
    stream: Stream, experts: _Array, weights: _Array, table: _Array, slots: _Array, hit_weights: _Array, /
) -> None: ...

# This implements `CpuChannel.submit_misses`.
def send_misses(
    stream: Stream,
    tray: Tray,
    layer: int,
    urgent: bool,
    x: _Array,
    experts: _Array,
    weights: _Array,
    table: _Array,
    limits: _Array,
    noted_experts: _Array,
    noted_weights: _Array,
    /,
) -> None: ...
def join_misses(stream: Stream, tray: Tray, refiner: Refiner | None, refined: _Array, out: _Array, /) -> None: ...

# This quantizes `weights` [rows, columns] to GGUF's type `kind`, given each column's `importance`. Only IQ1_M uses
# `grid`.
def quantize_blocks(
    stream: Stream, kind: int, grid: TernaryGrid, weights: _Array, importance: _Array, out: _Array, /
) -> None: ...

# This rounds `weights` [rows, columns] to GGUF's blocks of Q5_0. The columns must be whole blocks.
def round_to_q5_0(stream: Stream, weights: _Array, out: _Array, /) -> None: ...

# This is the converter's codebook search. `search_tile` in csrc/isa/search.hpp describes the arrays.
def search(
    stream: Stream,
    codebook: _Array,
    tile: int,
    targets: _Array,
    feedback: _Array | None,
    codes: _Array,
    errors: _Array,
    /,
) -> None: ...
