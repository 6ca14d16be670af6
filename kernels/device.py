"""Defines what a GPU worker asks of its device.

A `Device` owns memory and runs steps. Its kernels come in three groups: `dense` for everything outside the routed
experts, `experts` for the routed experts, and `cpu` for the work that it hands to the CPU workers.

Shapes, here and in the models: T rows in a step, S sequences, H hidden size, E experts, K routed experts per row,
I neurons per expert, D head size, N residual streams. Activations are float32 and indices are int32.

No operation's shapes depend on values, and none returns a value to the host, so a step can be replayed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.delta_weights import DeltaWeights
from rapidmoe.kernels.latent import LatentWeights
from rapidmoe.kernels.rope_style import LEADING_HALVES, RopeStyle
from rapidmoe.kernels.router_config import Router
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache
from rapidmoe.kernels.streams import BlockInput, HyperWeights
from rapidmoe.protocols.plan import KvBits
from rapidmoe.protocols.steps import MAX_GRAPH_ROWS
from rapidmoe.weights.blocks import DenseMatrix
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Planes

Outputs = TypeVar("Outputs")  # A recorded step returns these.

# Each device keeps these in a layout of its own.
Matrix: TypeAlias = Any
# These are one layer's KV pages: an array, or a tuple of optional arrays, in each of which the pages lie end to end.
Cache: TypeAlias = Any
Base: TypeAlias = Any  # It has numbered slots, each with room for one expert's base or residual.
Selection: TypeAlias = Any  # It lists the neurons that were handed to the CPU.

# This is work that the device can do while the CPU refines. It takes part of a layer's output and adds more to it.
OverlapCallback = Callable[[Tensor], Tensor]


class Gating(NamedTuple):
    """Holds a layer's router: its weights, and the rule by which it chooses."""

    matrix: Tensor  # [E, H]
    bias: Tensor  # [E]
    router: Router
    preset_experts: Tensor | None = None  # [T, K]: the step's experts, if the router is `preset`


class Routing(NamedTuple):
    """Lists each row's experts and their weights. An expert of weight 0 is not computed, and gives zeros."""

    experts: Tensor  # [T, K]
    weights: Tensor  # [T, K]


class ExpertSelection(NamedTuple):
    """Divides the routed experts into those to refine whole and the rest. Each has weight 0 in one of the two."""

    routing: Routing
    scores: Tensor  # [T, K]: each routing weight divided by its row's sum
    critical: Routing  # These experts' scores reach their row's threshold.
    rest: Routing


class PartialDown(NamedTuple):
    """Holds the down projection of the neurons that are not in `selection`."""

    parts: Tensor  # [T, n, H]: its partial sums
    selection: Selection


class Candidates(NamedTuple):
    """Holds what sampling needs of each row of logits, unless the tokens that it may pick are many."""

    tokens: Tensor  # [T, n]: those of the largest logits
    logits: Tensor  # [T, n]
    log_totals: Tensor  # [T]: the log-sum-exp of all the row's logits, each divided by its temperature


class DenseOps(Protocol):
    """Offers the kernels of everything outside the routed experts."""

    def load_matrix(self, matrix: DenseMatrix) -> Matrix:
        """Loads a matrix for `linear`. Its types may be any, but a matrix that is divided among heads has only one."""

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Cache:
        """Allocates one layer's KV pages, with `width` values per token.

        `width` counts the keys and the values of all KV heads. They are stored as bf16 or, with 8 `bits`, as int8 with
        a scale for every 32.
        """

    def copy_page(self, cache: Cache, source: int, target: int) -> None:
        """Copies one KV page. It is called between steps, and is never recorded."""

    def new_entries(self, pages: int, width: int, group_tokens: int) -> EntryCache:
        """Allocates a layer's entries of `width` values, one for each group of tokens. `width` is a multiple of 32."""

    def new_state(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        """Allocates float32 zeros [slots, *shape] for recurrent state. The layout within a slot is the device's own."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns x @ matrix.T, for x [T, inputs].

        If x is [T, heads, inputs], the matrix's rows are divided equally among the heads. Each head is multiplied by
        its own rows only, and the result is [T, heads, outputs of one head].
        """

    def add_linear(self, onto: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns `onto` [T, outputs] plus the `linear` of x [T, inputs]."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalizes along the last axis. `weight` has the shape of one row of x: [n], or [heads, D]."""

    def add_rms_norm(self, x: Tensor, y: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Returns x + scale * y [T, n], and its `rms_norm`."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Gives each row of x [T, n] a mean of 0 and a variance of 1, and then applies `weight` and `bias` [n]."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """Returns x + scale * y."""

    def hyper_connect(self, streams: Tensor, weights: HyperWeights) -> BlockInput:
        """Reads a block's input from `streams` [T, N, H], through a manifold-constrained hyper-connection.

        A row's logits are the projection of its N x H values after an unweighted RMS norm, times their group's scale,
        plus the bias. The input is the RMS norm of the sum of the streams, each times sigmoid(logit) + eps. The write
        weights are 2 sigmoid(logit). The mix starts as a softmax along each of its rows, plus eps. Its columns, and in
        every further Sinkhorn round first its rows, are then divided by their sums plus eps.
        """

    def stream_gates(self, x: Tensor, rank: int, scale: float) -> tuple[Tensor, Tensor]:
        """Returns silu of the first `rank` columns of scale * x [T, n], and twice the sigmoid of any other columns."""

    def average_streams(self, streams: Tensor, gates: Tensor | None = None) -> Tensor:
        """Returns the mean [T, H] of `streams` [T, N, H], after multiplying them by the sigmoid of any `gates`."""

    def write_streams(self, streams: Tensor, y: Tensor, weights: Tensor, mix: Tensor | None, scale: float) -> Tensor:
        """Mixes `streams` [T, N, H], and adds to each one scale * y [T, H] times its value in `weights` [T, N].

        New stream j takes mix[i, j] of old stream i, for `mix` [T, N, N]. Without a mix, it takes old stream j.
        """

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        """Scales each row of y [T, H] by one number: the sigmoid of `vector` [H] dotted with that row of x [T, H]."""

    def similarity_gate(self, y: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """Returns [T, n, H]: y [T, H] times one gate for each of the n pairs in `queries` and `keys` [T, n, H].

        With s a pair's dot product divided by sqrt(H), its gate is sigmoid(sign(s) * sqrt(max(|s|, 1e-6))).
        """

    def rope(
        self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, style: RopeStyle = LEADING_HALVES
    ) -> Tensor:
        """Applies RoPE to 2 n elements of each head of x [T, heads, D], where n is len(frequencies).

        `style` says which elements those are. They are multiplied by `gain`, and the others pass unchanged.
        """

    def sigmoid_gate(self, y: Tensor, gate: Tensor) -> Tensor:
        """Returns sigmoid(gate) * y. Both are [T, n]."""

    def activate(self, gate: Tensor, up: Tensor, gain: float, activation: Activation = SWIGLU) -> Tensor:
        """Returns `gain` times the activation of gate and up, which by default is silu(gate) * up."""

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Cache,
        batch: Batch,
        scale: float,
        sinks: Tensor | None = None,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Appends k and v [T, KV heads, D] to the cache, and then attends causally from q [T, heads, D].

        A head's value in `sinks` [heads] is one more score in its softmax, which adds nothing to the output. With
        `chosen`, a row reads only those groups' tokens and those of its unfinished group. A cache is used either
        always or never with `chosen`, so that a device may lay it out to suit.
        """

    def mla(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        weights: LatentWeights,
        cache: Cache,
        batch: Batch,
        scale: float,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Computes multi-head latent attention, and returns the heads' outputs side by side, [T, heads x value size].

        It normalizes `latent` [T, rank], applies RoPE to `k_rope` [T, n] and `q_rope` [T, heads, n], and appends the
        first two to the cache. A head's key is its projection of the latent followed by `k_rope`, and its query is `q`
        [T, heads, D] followed by `q_rope`. A model without RoPE has neither of those parts.
        """

    def window_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        state: Tensor,
        batch: Batch,
        scale: float,
        sinks: Tensor | None = None,
        entries: EntryCache | None = None,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Computes `attention` over a sliding window: a row sees its own token and the window - 1 before it.

        `state` [slots, window, width] holds each sequence's latest keys and values, in the slots that the batch names.
        Without `v`, there is one KV head, whose key is also its value. Such a head may also have `entries`. A row then
        sees, in the same softmax, the entries of the `chosen` groups or else of all the groups that have ended.
        """

    def pool(
        self, values: Tensor, gates: Tensor | None, bias: Tensor | None, state: Tensor, batch: Batch, group_tokens: int
    ) -> Tensor:
        """Pools `values` [T, C] by groups of tokens. A row that ends a group gets its entry, and any other zeros.

        An entry is a weighted sum of the tokens' values. In each column, the weights are a softmax over the tokens of
        `gates` [T, C] plus `bias` [group_tokens, C]. Without those two, the entry is the mean.

        `state` [slots, span, C or 2 C] holds the latest tokens' values and any gates. If the span is one group, the
        result is [T, C]. If it is two, the result is [T, C / 2]: an entry then covers the first half of the columns of
        the group before its own, if there is one, and the second half of the columns of its own.
        """

    def append_entries(self, x: Tensor, entries: EntryCache, batch: Batch) -> None:
        """Stores each row of x [T, width] that ends a group of tokens, as that group's entry."""

    def select_entries(
        self, q: Tensor, weights: Tensor | None, entries: EntryCache, batch: Batch, count: int
    ) -> Tensor:
        """Returns the indices [T, count] of each row's best entries, among those whose groups have ended.

        An entry's score is the sum over heads of relu(q . entry), for q [T, heads, width], each times its value in
        any `weights` [T, heads]. Of equal scores, the earlier entry wins. The indices ascend, and -1 fills the rest.
        """

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, batch: Batch, dilation: int = 1) -> Tensor:
        """Returns silu of the depthwise causal convolution of x [T, C] with `weight` [taps, C].

        The last tap multiplies the current row, and the taps are `dilation` rows apart. `state`
        [slots, (taps - 1) x dilation, C] holds each sequence's earlier rows, in the slots that the batch names.
        """

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, state: Tensor, batch: Batch
    ) -> Tensor:
        """Runs the gated delta rule on q and k [T, Hk, Dk], v [T, Hv, Dv], and a and b [T, Hv]. Returns [T, Hv, Dv].

        It L2-normalizes q and k, and divides q by sqrt(Dk). Each value head has a matrix S in `state`
        [slots, Hv, Dk, Dv], in the slots that the batch names. A row multiplies S by the decay that `DeltaWeights`
        defines, adds the outer product of k and sigmoid(b) * (v - k S), and outputs q S. If each key channel has its
        own decay, a is [T, Hv, Dk]. Dk and Dv are multiples of 32.
        """


class PendingRefinement(Protocol):
    """Stands for a request to refine that the CPU workers have been given."""

    @property
    def selection(self) -> Selection:
        """Returns the device's own record of what it selected, for `ExpertOps.begin_down`."""

    def join(self, activations: Tensor) -> Tensor:
        """Waits for the answer, corrects the selected `activations` in place, and returns the residuals' output.

        `activations` is [T, K, I]. The output [T, H] is the sum of the residual down vectors that were read, each
        times its corrected activation and its routing weight.
        """


class PendingMisses(Protocol):
    """Stands for a request to compute the experts that are not on the device."""

    def join(self) -> Tensor:
        """Waits for those experts' weighted sum [T, H], and returns it.

        It adds the cost of what the CPU refined in them to `Batch.refined`.
        """


class ExpertOps(Protocol):
    """Offers the kernels of the routed experts, and holds their bases. A rough value comes from a base alone."""

    def load_base(self, source: ExpertSource) -> Base:
        """Loads every expert into the slot of its own number."""

    def new_base(self, format: ExpertFormat, slots: int) -> Base:
        """Allocates empty slots, for `fill_base`."""

    def fill_base(self, base: Base, slot: int, planes: Planes) -> None:
        """Copies one expert into a slot, and returns once it is all there.

        Another thread may call this during a step that does not read that slot.
        """

    def route(self, x: Tensor, gating: Gating) -> Routing:
        """Returns each row's best experts, best first, or else its preset experts in their order.

        If a row names a preset expert more than once, the first gets the sum of their weights and the others get 0. An
        expert that does not exist, as in a padding row, is replaced by expert 0.
        """

    def arbitrate(self, x: Tensor, gating: Gating, thresholds: Tensor) -> ExpertSelection:
        """Routes, and picks the experts to refine whole, which are called critical.

        An expert is critical if its share of the row's routing weights reaches the row's value in `thresholds` [T].
        """

    def look_up(self, routing: Routing, table: Tensor) -> Routing:
        """Replaces each expert by its slot in the expert cache, which `table` [E] gives.

        A slot of -1 means that the expert is not cached. It gets slot 0 and weight 0, and so is not computed.
        """

    def rotate(self, x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
        """Rotates x [T, H] into the basis in which the `neuron` recipe stores experts or, if `inverse`, back.

        It multiplies by `signs` [H], which are 1 or -1, and then applies an orthonormal Hadamard matrix to each block
        of 256, and to what is left in blocks of 64. That spreads any outlier over its block.
        """

    def route_and_rotate(self, x: Tensor, gating: Gating, signs: Tensor) -> tuple[Routing, Tensor]:
        """Returns what `route` and `rotate` do."""

    def kept_neurons(
        self,
        x: Tensor,
        routing: Routing,
        owners: Tensor,
        vectors: Tensor,
        activation: Activation = SWIGLU,
        biases: Tensor | None = None,
    ) -> Tensor:
        """Returns the weighted sum [T, H] of the outputs of a layer's n unquantized neurons.

        `vectors` [n, 3, H] holds each neuron's gate, up and down, and `owners` [n] names its expert. A neuron counts
        only for the rows that are routed to that expert, with the expert's routing weight. Any `biases` [n, 2] are
        added to gate and up.
        """

    def base_gate_up(self, x: Tensor, routing: Routing, base: Base) -> tuple[Tensor, Tensor]:
        """Returns the gate and up projections [T, K, I] of x [T, H]. `routing` names slots of `base`."""

    def add_gate_up_biases(self, gate: Tensor, up: Tensor, routing: Routing, biases: Tensor) -> tuple[Tensor, Tensor]:
        """Returns gate and up [T, K, I] plus their experts' `biases` [E, 2, I], whatever the routing weights are."""

    def add_down_biases(self, x: Tensor, routing: Routing, biases: Tensor) -> Tensor:
        """Returns x [T, H] plus the weighted sum of each row's experts' `biases` [E, H]."""

    def score_vectors(
        self,
        gate: Tensor,
        up: Tensor,
        routing: Routing,
        base: Base,
        noise: float,
        gain: float,
        activation: Activation = SWIGLU,
    ) -> tuple[Tensor, Tensor]:
        """Returns what `DenseOps.activate` does, and the error that each vector is expected to add if it stays rough.

        `gate`, `up` and the activations are [T, K, I]. The scores are [T, K, 3, I], for gate, up and down, and
        docs/internals/method.md derives them. `noise` is a constant of the layer, which weighs the errors of gate and
        up against that of down. `gain` makes up for the shrinkage of quantized weights, and applies only to the
        activations.
        """

    def averaged_thresholds(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        """Returns a threshold [T] for each row of `scores` [T, n], by the averaged rule.

        It sorts each row, averages the sorted rows, and counts how many of those means reach the row's value in
        `thresholds` [T]. The new threshold lets that many of the row's own scores through. It is infinity if the count
        is 0. A threshold of 0 stays 0, so that every stage is read.
        """

    def begin_down(
        self, activations: Tensor, routing: Routing, base: Base, refinement: PendingRefinement
    ) -> PartialDown | None:
        """Computes `base_down` of the neurons that stay rough, while the CPU refines the others.

        Returns None if the device gains nothing by that.
        """

    def finish_down(
        self,
        activations: Tensor,
        routing: Routing,
        base: Base,
        begun: PartialDown | None,
        *,
        from_cpu: Tensor,
        signs: Tensor,
        onto: Tensor,
    ) -> Tensor:
        """Adds `from_cpu` [T, H] to `base_down`, rotates the sum back, and returns that plus `onto` [T, H].

        Given what `begin_down` has `begun`, it computes only the refined neurons, and takes the rest from there.
        """

    def base_down(self, activations: Tensor, routing: Routing, base: Base) -> Tensor:
        """Applies down to `activations` [T, K, I], and returns the weighted sum [T, H] over each row's experts."""


class CpuChannel(Protocol):
    """Hands work to the CPU workers. A request must be joined before the next of its kind is submitted."""

    def submit_refinement(
        self,
        layer: int,
        x: Tensor,
        routing: Routing,
        gate: Tensor,
        up: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        batch: Batch,
        stages: int = 1,
        vector_gain: float = 1.0,
    ) -> PendingRefinement:
        """Asks the CPU workers to refine whatever has a score that reaches its row's value in `thresholds` [T].

        `gate` and `up` [T, K, I] are the rough projections of x [T, H]. `scores` [T, K] select whole experts, and
        `scores` [T, K, 3, I] select vectors, which read up to `stages` stages (kernels/stages.py). A selected neuron's
        activation is multiplied by `vector_gain` for each of its vectors that stays rough. The cost of what is selected
        is added to `batch.refined`. `layer` counts MoE layers only.
        """

    def submit_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, batch: Batch
    ) -> PendingMisses:
        """Asks the CPU workers to compute the routed experts that are not cached, whose slot in `table` [E] is -1.

        `limits` says what they also refine. It is either each row's threshold for vectors [T], or the routing weights
        of the experts to refine whole [T, K], with 0 for the others. The whole routing, hits included, is copied into
        `noted`, from which the expert cache later learns what was used.
        """


class Device(Protocol):
    """Owns a device's memory and runs steps on it."""

    @property
    def dense(self) -> DenseOps: ...

    @property
    def experts(self) -> ExpertOps: ...

    @property
    def cpu(self) -> CpuChannel: ...

    @property
    def graph_rows(self) -> Sequence[int]:
        """Returns the sizes of decode step to record, in ascending order. A step of a size in between is padded."""

    def load_array(self, array: NDArray[Any]) -> Tensor:
        """Copies an array into the memory that holds the weights."""

    def upload(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the device. It may share the argument's memory."""

    def download(self, tensor: Tensor) -> Tensor:
        """Waits for all queued kernels, and returns the tensor in host memory. Raises if any of them failed.

        Every request to the CPU workers must have been joined.
        """

    def pinned(self, size_bytes: int) -> Tensor:
        """Returns bytes of host memory whose `upload` can be recorded, and then reads what they hold at each replay."""

    def download_later(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Returns arrays in host memory that hold these tensors' values after `synchronize`. It can be recorded.

        They last until it is called or replayed again.
        """

    def synchronize(self) -> None:
        """Waits for all queued kernels and copies, and raises as `download` does."""

    def candidates(self, logits: Tensor, temperatures: Tensor) -> Candidates | None:
        """Sums up `logits` [T, vocabulary] for sampling. Returns None if the host can read them all at no cost."""

    def warm_up(self, step: Callable[[], object]) -> None:
        """Compiles and loads the kernels of `step`. The device may run it, but asks nothing of the CPU workers."""

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Warms up and records `step`. Each call of the result runs it again on what its input tensors then hold.

        Its outputs last until any recorded step is run.
        """


class InHostMemory:
    """Implements part of `Device` for one that shares the host's memory, and so has nothing to copy or compile."""

    graph_rows = range(1, MAX_GRAPH_ROWS + 1)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor

    def download(self, tensor: Tensor) -> Tensor:
        return tensor

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.zeros(size_bytes, dtype=torch.uint8)

    def download_later(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        return [tensor.numpy() for tensor in tensors]

    def synchronize(self) -> None:
        pass

    def candidates(self, logits: Tensor, temperatures: Tensor) -> None:
        return None

    def warm_up(self, step: Callable[[], object]) -> None:
        pass
