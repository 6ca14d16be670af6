"""Runs some text through a bundle under many policies at once, teacher-forced, on the serving kernels.

It loads one layer at a time, so memory holds that layer and each policy's hidden states. Policies that have agreed in
every layer so far share one copy of those, which is called a lane.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert import workspace
from rapidmoe.convert.observe import whole_sequences
from rapidmoe.convert.paper import whole_q4_k
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.moe.arbiter import SHARES, score_table
from rapidmoe.moe.experts import Rule
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.moe.paper import PaperExperts
from rapidmoe.protocols.intermediates import Intermediates, concatenate
from rapidmoe.quality.harness import Harness
from rapidmoe.quality.policies import Policy, Setting
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.layout import residual_file
from rapidmoe.weights.planes import ExpertFormat, expert_bytes

# Returns the source's gate, up and down, given a layer and an expert.
ReadExpert = Callable[[int, int], list[Tensor]]

_SAMPLES_PER_ROW = 64
_WORK_PER_SAVE = 10  # After saving, a sweep works for this many times as long before it saves again.


class _WholeOnCpu(PaperExperts):
    """Takes nothing from the bases of the critical experts, as the CPU holds those experts whole."""

    def critical_gate_up(self, x: Tensor, critical: Routing) -> tuple[Tensor, Tensor]:
        zeros = torch.zeros(*critical.experts.shape, self.base.width)
        return zeros, zeros


class _MoeLayer:
    """Holds a loaded MoE layer, and the variants of its routed experts that the policies ask for."""

    def __init__(self, harness: Harness, bundle: Bundle, number: int, read_expert: ReadExpert | None) -> None:
        self._harness = harness
        self._bundle = bundle
        self._number = number
        self._read_expert = read_expert
        self.moe_index = bundle.config.moe_index(number)
        self.layer, experts = harness.load(number)
        assert isinstance(experts, NeuronExperts | PaperExperts)
        self._experts = experts
        self._residual_format = bundle.residual_formats(number)[0]
        self.stages = bundle.spec.stages(number)

    def experts_for(self, setting: Setting) -> tuple[NeuronExperts | PaperExperts, ExpertFormat]:
        """Returns the routed experts under a setting, and the format of the first stage that the CPU holds."""
        experts: NeuronExperts | PaperExperts
        if setting.whole:
            experts, cpu_format = self._whole_on_cpu
        else:
            experts = self._experts
            cpu_format = self._residual_format
        if setting.skip_rest:
            experts = replace(experts, rough_gain=0.0)
        return experts, cpu_format

    @cached_property
    def _whole_on_cpu(self) -> tuple[PaperExperts, ExpertFormat]:
        """Returns experts for which the CPU holds whole Q4_K weights, quantized from the source, and their format."""
        assert self._read_expert is not None
        host_part = self._bundle.part(residual_file(self._number, stage=1))
        whole = whole_q4_k(self._harness.host, partial(self._read_expert, self._number), host_part)
        experts = _WholeOnCpu(
            device=self._harness.refining_device(self.moe_index, [whole]),
            layer=self.moe_index,
            base=self._experts.base,
            activation=self._bundle.config.activation,
            biases=self._experts.biases,
        )
        return experts, whole.format


class Sweep:
    """Runs `sequences` under each policy. The first `prompt_share` of each sequence counts as its prompt.

    A row is one token of one sequence. The attributes hold the results once `run` has returned.

    Attributes:
        decoding: [row], whether the row comes after its prompt.
        lanes: The last layer's output, for each lane.
        lane_of: [policy], the index of its lane.
        refined: [policy, MoE layer, row], the experts' worth that were refined.
        expert_bytes: [policy, MoE layer], what the CPU reads to refine one such unit.
        scores: [token or averaged rule, MoE layer, point], the first policy's score tables, if they were asked for.
    """

    def __init__(
        self,
        bundle: Bundle,
        sequences: list[list[int]],
        prompt_share: float,
        policies: Sequence[Policy],
        record_scores: bool = False,
        read_expert: ReadExpert | None = None,
    ) -> None:
        """`read_expert` reads the source's experts, and is needed only if a policy has a `whole` setting."""
        self._bundle = bundle
        self._config = bundle.config
        self._policies = policies
        self._record_scores = record_scores
        self._read_expert = read_expert
        identity = repr((bundle.manifest.files, sequences, prompt_share, policies))
        self._journal_name = f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npz"
        self._lengths = [len(sequence) for sequence in sequences]
        self._prompt_lengths = [max(1, int(length * prompt_share)) for length in self._lengths]
        self.harness = Harness(bundle, max(self._lengths))

        lengths = zip(self._lengths, self._prompt_lengths, strict=True)
        self.decoding = np.concatenate([np.arange(length) >= prompt_length for length, prompt_length in lengths])
        self.lanes = [self.harness.embed(sequences)]
        self.lane_of = [0] * len(policies)
        moe_layers = len(self._config.moe_layers)
        self.refined = np.zeros((len(policies), moe_layers, len(self.decoding)), np.float32)
        self.expert_bytes = np.zeros((len(policies), moe_layers))
        self.scores = np.zeros((2, moe_layers, len(SHARES)))

    def run(self, report: Callable[[int, int], None], journal: Path | None = None) -> "Sweep":
        """Runs every layer. With a `journal` folder, an equal sweep that was interrupted goes on from its last save."""
        moe_layers = self._config.moe_layers
        path = journal / self._journal_name if journal else None
        done = self._restore(path)
        next_save_s = 0.0
        for number in range(moe_layers[done - 1] + 1 if done else 0, self._config.num_layers):
            if number not in moe_layers:
                self._run_dense_layer(number)
                continue
            report(done, len(moe_layers))
            self._run_moe_layer(_MoeLayer(self.harness, self._bundle, number, self._read_expert))
            done += 1
            began_s = time.monotonic()
            if path and (began_s >= next_save_s or done == len(moe_layers)):
                self._save(path, done)
                next_save_s = began_s + _WORK_PER_SAVE * (time.monotonic() - began_s)
        report(done, len(moe_layers))
        return self

    def _run_dense_layer(self, number: int) -> None:
        layer = self.harness.load(number).layer
        for index, lane in enumerate(self.lanes):
            outputs = [layer(inputs, whole_sequences([len(inputs.hidden)], 0)) for inputs in self._by_sequence(lane)]
            self.lanes[index] = concatenate(outputs, torch.cat)

    def _run_moe_layer(self, layer: _MoeLayer) -> None:
        """Runs an MoE layer on every lane. A lane whose policies differ in this layer forks, once for each setting."""
        forks: dict[tuple[int, Setting], list[int]] = {}
        for number, policy in enumerate(self._policies):
            forks.setdefault((self.lane_of[number], policy[layer.moe_index]), []).append(number)
        last_setting = dict(forks.keys())
        old_lanes = dict(enumerate(self.lanes))
        self.lanes = []
        for (lane, setting), policy_numbers in forks.items():
            # A lane is freed as soon as its last fork has run.
            inputs = old_lanes.pop(lane) if last_setting[lane] == setting else old_lanes[lane]
            for number in policy_numbers:
                self.lane_of[number] = len(self.lanes)
            self.lanes.append(self._run_lane(layer, setting, inputs, policy_numbers))

    def _run_lane(
        self, layer: _MoeLayer, setting: Setting, lane: Intermediates[Tensor], policy_numbers: list[int]
    ) -> Intermediates[Tensor]:
        """Runs each sequence through the layer, and records what was refined for these policies."""
        config = self._config
        experts, cpu_format = layer.experts_for(setting)
        samples = _ScoreSamples() if self._record_scores and 0 in policy_numbers else None
        outputs = []
        costs = []
        for inputs, prompt_rows in zip(self._by_sequence(lane), self._prompt_lengths, strict=True):
            rows = len(inputs.hidden)
            batch = whole_sequences([rows], len(config.moe_layers))
            batch.thresholds[layer.moe_index] = setting.limits(rows, prompt_rows)
            rule = setting.rule_for(experts.device, prompt_rows, config.top_k, layer.stages)
            if samples:
                rule = samples.watching(rule)
            outputs.append(layer.layer.with_experts(replace(experts, rule=rule))(inputs, batch))
            costs.append(batch.refined.numpy())
        self.refined[policy_numbers, layer.moe_index] = np.concatenate(costs) / (NEURON_COST * config.expert_width)
        self.expert_bytes[policy_numbers, layer.moe_index] = expert_bytes(cpu_format)
        if samples:
            self.scores[:, layer.moe_index] = samples.tables()
        return concatenate(outputs, torch.cat)

    def _by_sequence(self, lane: Intermediates[Tensor]) -> list[Intermediates[Tensor]]:
        """Splits a lane's rows into one view for each sequence."""
        ends = zip(accumulate(self._lengths), self._lengths, strict=True)
        return [lane.map(itemgetter(slice(end - length, end))) for end, length in ends]

    def _save(self, path: Path, done: int) -> None:
        """Writes the results and hidden states after `done` MoE layers, so that an interrupted sweep can resume."""
        arrays = {
            "done": done,
            "lane_of": self.lane_of,
            "refined": self.refined,
            "expert_bytes": self.expert_bytes,
            "scores": self.scores,
        }
        for index, lane in enumerate(self.lanes):
            arrays |= workspace.named_arrays(f"lane{index}", lane.map(Tensor.numpy))
        workspace.save_arrays(path, arrays)

    def _restore(self, path: Path | None) -> int:
        """Loads what `_save` wrote, if anything, and returns the number of MoE layers that are done."""
        saved = workspace.load_arrays(path) if path else {}
        if not saved:
            return 0
        self.lane_of = saved["lane_of"].tolist()
        lanes = range(max(self.lane_of) + 1)
        self.lanes = [
            workspace.saved_values(f"lane{index}", saved, self._config).map(torch.from_numpy) for index in lanes
        ]
        self.refined = saved["refined"]
        self.expert_bytes = saved["expert_bytes"]
        self.scores = saved["scores"]
        return int(saved["done"])


class _ScoreSamples:
    """Collects one layer's scores: a sample of each row's, and each sequence's as the averaged rule sees them."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._per_token: list[Tensor] = []
        self._averaged: list[Tensor] = []

    def watching(self, rule: Rule) -> Rule:
        """Returns a rule that records the scores, and then applies this one."""

        def watch(scores: Tensor, thresholds: Tensor) -> Tensor:
            picks = self._random.integers(scores.numel(), size=_SAMPLES_PER_ROW * len(scores))
            self._per_token.append(scores.flatten()[picks])
            self._averaged.append(torch.from_numpy(np.sort(scores.numpy()).mean(0)))
            return rule(scores, thresholds)

        return watch

    def tables(self) -> list[list[float]]:
        """Returns the layer's row of `Profile.scores` under the per-token rule, and then under the averaged rule."""
        return [score_table(torch.cat(sample).numpy()) for sample in (self._per_token, self._averaged)]
