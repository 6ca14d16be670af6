"""Drafts tokens with a model's head for multi-token prediction (MTP), which runs as a model of one layer.

Its row at a position takes the model's hidden state there and the embedding of the next token, and predicts the token
after that. It has KV pages and state slots of its own, under the same numbers as the model's.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rapidmoe.gpu_worker.batches import split_segment
from rapidmoe.gpu_worker.head import Head
from rapidmoe.gpu_worker.stage import Stage, StageOutput
from rapidmoe.kernels.device import Device
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.layers.common.head import LmHead
from rapidmoe.layers.mtp import MTP_INPUT
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import PAGE_TOKENS
from rapidmoe.protocols.steps import NO_SLOT, Outcome, SampleRequest, SamplingParams, ScoreRequest, Segment
from rapidmoe.store.layout import HEAD
from rapidmoe.store.loading import Embedding
from rapidmoe.store.model_store import ModelStore
from rapidmoe.store.mtp_store import MtpStore
from rapidmoe.weights.tensors import Floats

_GREEDY = SampleRequest(SamplingParams(temperature=0))


class _Run(NamedTuple):
    """Holds one sequence's part of a pass through the head."""

    number: int  # This is its segment's place in the step.
    segment: Segment  # Each of its tokens is the one that follows a row.
    hidden: Floats
    wanted: int  # This many more drafts are wanted.


class MtpDrafter:
    """Follows every step of the model, to fill the head's KV cache, and drafts for the segments that ask for it.

    The arguments after `embedding` are those of `Stage`.
    """

    def __init__(
        self,
        device: Device,
        model: ModelStore,
        lm_head: LmHead,
        embedding: Embedding,
        *,
        capacity: StateCapacity,
        step_rows: int,
        context: int,
    ) -> None:
        store = MtpStore(model)
        own_head = LmHead(device, store.config, output=lm_head.output, weights=store.part(HEAD))
        self._stage = Stage(device, store, [0], capacity=capacity, step_rows=step_rows, context=context, head=own_head)
        self._head = Head(device, own_head)
        self._embedding = embedding
        self._step_rows = step_rows
        self.config = store.config
        self.state = self._stage.state

    def __call__(self, segments: list[Segment], step: StageOutput, outcomes: list[Outcome]) -> list[Outcome]:
        """Takes a step of the model that has been sampled, and returns its outcomes with their drafts."""
        runs = self._first_runs(segments, step, outcomes)
        if len(runs) == 1:
            runs = [self._run_all_but_last_piece(runs[0])]
        drafts: list[list[int]] = [[] for _ in segments]
        while runs:
            output = self._run(runs)
            hidden = self._hidden(output)
            guesses = self._head([run.segment for run in runs], output)
            next_runs = []
            end = 0
            for run, guess in zip(runs, guesses, strict=True):
                end += len(run.hidden)
                drafts[run.number] += guess.tokens
                # The next row may lie in a page that the sequence does not have yet.
                if guess.tokens and run.wanted > 1 and run.segment.end < len(run.segment.pages) * PAGE_TOKENS:
                    next_runs.append(
                        _Run(
                            run.number, _after(run.segment, guess.tokens), hidden[end - 1 : end].copy(), run.wanted - 1
                        )
                    )
            runs = next_runs
        return [replace(outcome, drafts=guesses) for outcome, guesses in zip(outcomes, drafts, strict=True)]

    def _first_runs(self, segments: list[Segment], step: StageOutput, outcomes: list[Outcome]) -> list[_Run]:
        """Pairs each row that a step has kept with its next token. A request for scores is left out."""
        runs = []
        first = 0
        for number, (segment, outcome) in enumerate(zip(segments, outcomes, strict=True)):
            last_token = outcome.tokens[-1] if outcome.tokens else segment.next_token
            if last_token is not None and not isinstance(segment.output, ScoreRequest):
                kept = segment.kept_tokens(outcome)
                wanted = segment.output.mtp_drafts if segment.output else 0
                shifted = replace(
                    segment,
                    tokens=[*segment.tokens[1:kept], last_token],
                    output=_GREEDY if wanted else None,
                    prompt_scores=None,
                    draft_count=0,
                )
                runs.append(_Run(number, shifted, self._hidden(step)[first : first + kept], wanted))
            first += len(segment.tokens)
        return runs

    def _run_all_but_last_piece(self, run: _Run) -> _Run:
        """Cuts a chunk of streamed prefill into ordinary steps. It returns the last, and runs the rest."""
        *earlier, last = split_segment(run.segment, self._step_rows)
        for index, piece in enumerate(earlier):
            self._run([run._replace(segment=piece, hidden=run.hidden[index * self._step_rows :][: self._step_rows])])
        return run._replace(segment=last, hidden=run.hidden[-len(last.tokens) :])

    def _run(self, runs: list[_Run]) -> StageOutput:
        """Runs the head's layer. Its streams begin as zeros, to which its first block adds the projected inputs."""
        hidden = np.concatenate([run.hidden for run in runs])
        embedded = self._embedding.rows([token for run in runs for token in run.segment.tokens])
        by_stream = hidden.reshape(len(hidden), self.config.residual.streams, -1)
        pairs = np.stack(np.broadcast_arrays(embedded[:, None], by_stream), axis=2)
        inputs = Intermediates(np.zeros_like(hidden), {MTP_INPUT: pairs.reshape(len(hidden), -1)})
        return self._stage.run([run.segment for run in runs], inputs)

    def _hidden(self, step: StageOutput) -> Floats:
        """Returns what the head takes of the model's step or of its own: several streams, or else the final norm."""
        assert step.head_inputs is not None
        return step.intermediates.hidden if self.config.residual.streams > 1 else step.head_inputs


def _after(segment: Segment, tokens: list[int]) -> Segment:
    """Returns the segment that goes on from another with guessed tokens. It must not write any recurrent state."""
    read_slot = segment.read_slot if segment.write_slot == NO_SLOT else segment.write_slot
    return replace(
        segment,
        tokens=tokens,
        start=segment.end,
        read_slot=read_slot,
        write_slot=NO_SLOT,
        page_copy=None,
        phase="decode",
    )
