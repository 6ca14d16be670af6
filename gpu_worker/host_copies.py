"""Copies KV pages and slots of recurrent state between a device and the prefix cache's frames of host memory."""

from collections.abc import Iterable, Iterator
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor

from rapidmoe.kernels.sparse import EntryCache
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.layers.common.spec import Recurrent, StateSpec
from rapidmoe.protocols.plan import pages_for
from rapidmoe.protocols.steps import NO_PAGE, NO_SLOT, HostCopy, Segment
from rapidmoe.shm.frames import Frames


class DeviceState:
    """Views the state of consecutive layers as bytes, whatever layout their device gives it.

    `states` has what `capacity` allocated for each declaration, in the order of the layers.
    """

    def __init__(self, states: Iterable[tuple[StateSpec, Any]], capacity: StateCapacity) -> None:
        self.page_planes: list[Tensor] = []  # Each is [pages, bytes].
        self.slot_planes: list[Tensor] = []  # Each is [slots, bytes].
        for spec, state in states:
            if not isinstance(spec, Recurrent):
                self.page_planes += _planes(state, capacity.pages)
            elif capacity.slots:
                self.slot_planes += _planes(state, capacity.slots)

    def followed_by(self, later: "DeviceState") -> "DeviceState":
        """Returns the state of these layers and then of some later ones."""
        both = shallow_copy(self)
        both.page_planes = self.page_planes + later.page_planes
        both.slot_planes = self.slot_planes + later.slot_planes
        return both

    @property
    def page_bytes(self) -> int:
        return sum(plane.shape[1] for plane in self.page_planes)

    @property
    def slot_bytes(self) -> int:
        return sum(plane.shape[1] for plane in self.slot_planes)


class HostCopier:
    """Makes one worker's part of each `HostCopy`.

    A frame holds all the model's layers in order. `earlier_page_bytes` and `earlier_slot_bytes` are what the layers of
    the workers before this one take of it.
    """

    def __init__(self, state: DeviceState, frames: Frames, *, earlier_page_bytes: int, earlier_slot_bytes: int) -> None:
        self.copies_made = 0  # The watchdog takes a change in this as a sign of life.
        self._state = state
        self._frames = frames
        self._page_offset = earlier_page_bytes
        self._slot_offset = frames.tier.page_bytes + earlier_slot_bytes

    def run(self, copies: Iterable[HostCopy]) -> None:
        """Makes the copies in order. When it returns, the device neither reads nor writes their frames any more."""
        for copy in copies:
            frame = torch.from_numpy(self._frames[copy.frame])
            if copy.page != NO_PAGE:
                _copy(self._state.page_planes, copy.page, frame[self._page_offset :], to_host=copy.to_host)
            if copy.slot != NO_SLOT:
                _copy(self._state.slot_planes, copy.slot, frame[self._slot_offset :], to_host=copy.to_host)
            self.copies_made += 1

    def clear_new_pages(self, segments: Iterable[Segment]) -> None:
        """Zeroes the pages that these segments begin, so that no frame gets what an earlier request left in them.

        Only a model with snapshots needs it. Any other saves nothing but pages in which every row was overwritten.
        """
        if not self._frames.tier.snapshots:
            return
        for segment in segments:
            for page in segment.pages[pages_for(segment.start) :]:
                for plane in self._state.page_planes:
                    plane[page].zero_()


def _planes(state: Any, count: int) -> Iterator[Tensor]:
    """Yields each of the arrays that make up a state of `count` pages or slots, viewed as [count, bytes]."""
    if isinstance(state, EntryCache):
        state = state.values
    for array in state if isinstance(state, tuple) else [state]:
        if array is not None:
            tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
            yield tensor.view(count, tensor.numel() // count).view(torch.uint8)


def _copy(planes: list[Tensor], row: int, host: Tensor, *, to_host: bool) -> None:
    """Copies one row of each plane to or from `host`, in which those rows lie end to end."""
    start = 0
    for plane in planes:
        end = start + plane.shape[1]
        if to_host:
            host[start:end].copy_(plane[row])
        else:
            plane[row].copy_(host[start:end])
        start = end
