"""Runs some text through a bundle under many policies at once, teacher-forced, on the serving kernels.

It takes a layer at a time, so memory holds one layer and each policy's hidden states. Policies that have agreed so far
share theirs.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert import workspace
from rapidmoe.convert.observe import whole_sequences
from rapidmoe.convert.paper import whole_q4_k
from rapidmoe.kernels.device import Routing
from rapidmoe.models.decoder import build_layer
from rapidmoe.moe.arbiter import SHARES, score_table
from rapidmoe.moe.experts import Rule
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.moe.paper import PaperExperts
from rapidmoe.quality.harness import Harness
from rapidmoe.quality.policies import Policy, Setting
from rapidmoe.store.bundle import Bundle, layer_file, residual_file
from rapidmoe.store.loading import Embedding, load_weights
from rapidmoe.weights.planes import ExpertSource, expert_bytes

_SAMPLES_A_ROW = 64


class _WholeOnCpu(PaperExperts):
    def critical_gate_up(self, x: Tensor, critical: Routing) -> tuple[Tensor, Tensor]:
        nothing = torch.zeros(*critical.experts.shape, self.base.width)
        return nothing, nothing


@dataclass
class _LoadedLayer:
    rig: Harness
    bundle: Bundle
    index: int  # among the MoE layers
    read_expert: Callable[[int, int], list[Tensor]] | None

    def __post_init__(self) -> None:
        self._layer = self.bundle.config.moe_layers[self.index]
        part, self._host_side = (self.bundle.part(name(self._layer)) for name in (layer_file, residual_file))
        residuals = self._host_side.experts["residual"]
        self.weights = load_weights(self.rig.device, part)
        self._split = (
            self.bundle.recipe.load_experts(
                self.rig.refining(self.index, residuals), part, shape=self.bundle.config.expert_shape, layer=self.index
            ),
            residuals,
        )

    def split_for(self, setting: Setting) -> tuple[NeuronExperts | PaperExperts, ExpertSource]:
        """The layer's experts, and what the CPU holds for them."""
        split, held = self._whole if setting.whole else self._split
        assert isinstance(split, NeuronExperts | PaperExperts)
        return replace(split, rough_gain=0.0) if setting.skip_rest else split, held

    @cached_property
    def _whole(self) -> tuple[PaperExperts, ExpertSource]:
        read = self.read_expert
        assert read is not None
        held = whole_q4_k(self.rig.host, lambda expert: read(self._layer, expert), self._host_side)
        experts = _WholeOnCpu(
            device=self.rig.refining(self.index, held),
            layer=self.index,
            base=self._split[0].base,
            activation=self.bundle.config.expert_shape.activation,
        )
        return experts, held


class Sweep:
    """After `run`, where a layer is an MoE layer:

    - `hidden[lane_of[policy]]` holds the last layer's output for every sequence's rows;
    - `refined` is [policy, layer, row], in experts' worth;
    - `expert_bytes` is [policy, layer]: what the CPU reads for one expert's worth;
    - `scores` is the first policy's tables, [token or averaged rule, layer, point], if they were asked for.
    """

    def __init__(
        self,
        bundle: Bundle,
        sequences: list[list[int]],
        prompt_share: float,
        policies: Sequence[Policy],
        record_scores: bool = False,
        read_expert: Callable[[int, int], list[Tensor]] | None = None,
    ) -> None:
        self._bundle, self._config = bundle, bundle.config
        self._policies, self._record_scores, self._read_expert = policies, record_scores, read_expert
        self._name = hashlib.sha256(
            repr((bundle.manifest.files, sequences, prompt_share, policies)).encode()
        ).hexdigest()
        self._lengths = [len(sequence) for sequence in sequences]
        self._prompts = [max(1, int(length * prompt_share)) for length in self._lengths]
        self.rig = Harness(bundle, max(self._lengths))
        self._cache = self.rig.new_cache()

        self.decoding = np.concatenate([np.arange(n) >= p for n, p in zip(self._lengths, self._prompts, strict=True)])
        self.hidden = [torch.from_numpy(Embedding(bundle)(list(chain(*sequences))))]
        self.lane_of = [0] * len(policies)
        self._layers = len(self._config.moe_layers)
        self.refined = np.zeros((len(policies), self._layers, len(self.decoding)), np.float32)
        self.expert_bytes = np.zeros((len(policies), self._layers))
        self.scores = np.zeros((2, self._layers, len(SHARES)))

    def run(self, report: Callable[[int, int], None], journal: Path | None = None) -> "Sweep":
        """With a `journal` folder, an equal sweep that was interrupted goes on from where it last saved."""
        path, layers = journal and journal / f"{self._name[:32]}.npz", self._layers
        next_save = 0.0
        for index in range(self._restore(path), layers):
            report(index, layers)
            if index == 0:
                self._run_dense_layers()
            self._advance(_LoadedLayer(self.rig, self._bundle, index, self._read_expert))
            if path and ((began := time.monotonic()) >= next_save or index + 1 == layers):
                self._save(path, index + 1)
                next_save = began + 10 * (time.monotonic() - began)  # saving takes at most a tenth of the time
        report(layers, layers)
        return self

    def _run_dense_layers(self) -> None:
        device = self.rig.device
        for layer in range(self._config.dense_layers):
            forward = build_layer(
                device, self._config, load_weights(device, self._bundle.part(layer_file(layer))), None
            )
            for rows in torch.split(self.hidden[0], self._lengths):
                rows.copy_(forward(rows, whole_sequences([len(rows)], 0)[0], self._cache))

    def _advance(self, layer: _LoadedLayer) -> None:
        forks: dict[tuple[int, Setting], list[int]] = {}
        for number, policy in enumerate(self._policies):
            forks.setdefault((self.lane_of[number], policy[layer.index]), []).append(number)
        before, self.hidden = dict(enumerate(self.hidden)), []
        last_use = dict(iter(forks))
        for (lane, setting), numbers in forks.items():
            x = before.pop(lane) if last_use[lane] == setting else before[lane]
            for number in numbers:
                self.lane_of[number] = len(self.hidden)
            self.hidden.append(self._run_lane(layer, setting, x, numbers))

    def _run_lane(self, layer: _LoadedLayer, setting: Setting, x: Tensor, numbers: list[int]) -> Tensor:
        config, (split, held) = self._config, layer.split_for(setting)
        outputs, counts = [], []
        samples = _ScoreSamples() if self._record_scores and 0 in numbers else None
        for rows, prompt_rows in zip(torch.split(x, self._lengths), self._prompts, strict=True):
            batch, _ = whole_sequences([len(rows)], self._layers)
            batch.thresholds[layer.index] = setting.limits(len(rows), prompt_rows)
            rule = setting.rule_for(split.device, prompt_rows, config.top_k)
            experts = replace(split, rule=samples.watching(rule) if samples else rule)
            outputs.append(build_layer(self.rig.device, config, layer.weights, experts)(rows, batch, self._cache))
            counts.append(batch.refined.numpy())
        self.refined[numbers, layer.index] = np.concatenate(counts) / config.expert_width
        self.expert_bytes[numbers, layer.index] = expert_bytes(held.format)
        if samples:
            self.scores[:, layer.index] = samples.tables()
        return torch.cat(outputs)

    def _save(self, path: Path, done: int) -> None:
        lanes = {f"lane{lane}": x.numpy() for lane, x in enumerate(self.hidden)}
        counted = {"refined": self.refined, "expert_bytes": self.expert_bytes, "scores": self.scores}
        workspace.save_arrays(path, {"done": done, "lane_of": self.lane_of} | counted | lanes)

    def _restore(self, path: Path | None) -> int:
        if not path or not (saved := workspace.load_arrays(path)):
            return 0
        self.lane_of = saved["lane_of"].tolist()
        self.hidden = [torch.from_numpy(saved[f"lane{lane}"]) for lane in range(max(self.lane_of) + 1)]
        self.refined, self.expert_bytes, self.scores = saved["refined"], saved["expert_bytes"], saved["scores"]
        return int(saved["done"])


class _ScoreSamples:
    """Of one layer: scores as each row has them, and as the averaged rule sees each sequence's."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._own: list[Tensor] = []
        self._averaged: list[Tensor] = []

    def watching(self, rule: Rule) -> Rule:
        def watch(scores: Tensor, thresholds: Tensor) -> Tensor:
            self._own.append(scores.flatten()[self._random.integers(scores.numel(), size=_SAMPLES_A_ROW * len(scores))])
            self._averaged.append(torch.from_numpy(np.sort(scores.numpy()).mean(0)))
            return rule(scores, thresholds)

        return watch

    def tables(self) -> list[list[float]]:
        return [score_table(torch.cat(sample).numpy()) for sample in (self._own, self._averaged)]
