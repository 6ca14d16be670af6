"""Brings weights from the CPU workers into a device's slots, on a thread of its own.

While the link empties one of the mailbox's two staging trays, the CPU workers fill the other.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from rapidmoe.kernels.device import Base, Device
from rapidmoe.shm.mailbox import STAGED_EXPERTS, Tray
from rapidmoe.weights.planes import ExpertFormat, expert_bytes, laid_out


class Route(NamedTuple):
    """Where some experts come from, and where they go."""

    layer: int  # among the MoE layers
    residuals: bool
    format: ExpertFormat
    slots: Base


class _CopyRequest(NamedTuple):
    route: Route
    expert: int
    slot: int
    arrival: "Future[None]"


class CopyThread:
    def __init__(self, device: Device, trays: Sequence[Tray]) -> None:
        self._device, self._trays = device, trays
        self._waiting: deque[_CopyRequest] = deque()
        self._called = threading.Condition()
        self._failure: Exception | None = None
        threading.Thread(target=self._run, name="copy", daemon=True).start()

    def send(self, route: Route, expert: int, slot: int) -> "Future[None]":
        """Copies arrive in order. One that has not begun can be cancelled, and then leaves its slot alone."""
        arrival: Future[None] = Future()
        with self._called:
            if self._failure:
                raise self._failure
            self._waiting.append(_CopyRequest(route, expert, slot, arrival))
            self._called.notify()
        return arrival

    def staging_s(self, route: Route, expert: int) -> float:
        """Times the CPU workers' part of one copy. Nothing may be on its way."""
        began = time.perf_counter()
        self._trays[0].ask_for_weights(route.layer, [expert], route.residuals)
        self._trays[0].await_answer(spin=True)
        return time.perf_counter() - began

    def _run(self) -> None:
        idle, asked = list(self._trays), deque[tuple[Tray, list[_CopyRequest]]]()
        try:
            while True:
                with self._called:
                    self._called.wait_for(lambda: asked or self._waiting)
                    while idle and (parcels := self._next_load()):
                        asked.append((tray := idle.pop(), parcels))
                        route = parcels[0].route
                        tray.ask_for_weights(route.layer, [parcel.expert for parcel in parcels], route.residuals)
                if asked:
                    self._deliver(*asked[0])
                    idle.append(asked.popleft()[0])
        except Exception as error:
            with self._called:
                self._failure = error
                for parcel in (*(parcel for _, parcels in asked for parcel in parcels), *self._waiting):
                    if parcel.arrival.running() or (
                        not parcel.arrival.done() and parcel.arrival.set_running_or_notify_cancel()
                    ):
                        parcel.arrival.set_exception(error)

    def _next_load(self) -> list[_CopyRequest]:
        """As many of one route as a tray holds."""
        parcels: list[_CopyRequest] = []
        while self._waiting:
            route = self._waiting[0].route
            room = min(len(self._trays[0].staged) // expert_bytes(route.format), STAGED_EXPERTS)
            if parcels and (route is not parcels[0].route or len(parcels) >= room):
                break
            if (parcel := self._waiting.popleft()).arrival.set_running_or_notify_cancel():
                parcels.append(parcel)
        return parcels

    def _deliver(self, tray: Tray, parcels: list[_CopyRequest]) -> None:
        tray.await_answer(spin=False)
        route = parcels[0].route
        for parcel, *planes in zip(parcels, *laid_out(route.format, tray.staged, len(parcels)), strict=True):
            self._device.experts.fill_base(route.slots, parcel.slot, planes)
            parcel.arrival.set_result(None)
