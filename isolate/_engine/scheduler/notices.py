"""What the scheduler tells the user. Each thing is said once."""

from __future__ import annotations

from isolate._text import Once, count, size
from isolate._workers.protocol import GpuReading, Notice, Survey

from .idleness import Idleness
from .memory_policy import describe
from .placing import Placer
from .slots import QueuedTrial, Slot


class Notices:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._once = Once()
        self._notices: list[Notice] = []

    def take(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def opening(self, surveys: list[Survey]) -> None:
        options = self._placer.options
        idle = " or ".join(
            f"{name}="
            for name in ("per_device", "memory", "mps")
            if getattr(options, name) or name in options.by_point
        )
        if idle and surveys and not any(survey.gpus for survey in surveys):
            self._notices.append(Notice(f"Trials run on CPU slots, with no effect from {idle}."))
        for survey in surveys if not options.shuns_others else ():
            used = self._placer.policy.eligible(survey.gpus, options.request)
            for gpu in (gpu for gpu in survey.gpus if gpu.foreign * 2 > gpu.total):
                what = "Little room on" if gpu in used else "Passing over"
                self._notices.append(Notice(f"{what} {describe(gpu)}."))

    def at_limit(self) -> None:
        if self._once.is_new("limit"):
            text = "Fewer trials run at once: there are not enough open files, processes or memory for more."
            self._notices.append(Notice(f"{text} See `ulimit -n` and `ulimit -u`, or lower n_jobs."))

    def set_aside(self, uuid: str, why: str) -> None:
        if (gpu := self._reading(uuid)) and self._once.is_new(uuid):
            text = f"GPU {gpu.index} ({uuid}) is set aside: {why}. Trials run on the GPUs that are left."
            self._notices.append(Notice(text, warning=True))

    def resting(self, uuid: str) -> None:
        if (gpu := self._reading(uuid)) and self._once.is_new(("resting", uuid)):
            text = f"Trials fail on one GPU and succeed on others, so it gets fewer of them. {describe(gpu)}."
            self._notices.append(Notice(text))

    def waiting_for_strangers(self, seconds: float) -> None:
        if self._once.is_new("strangers"):
            self._once.is_new("waiting")  # this notice stands for that one too
            text = f"A trial ran out of GPU memory, and waits up to {seconds:g} s for another process to free some"
            self._notices.append(Notice(f"{text}. {'; '.join(map(describe, self._readings()))}."))

    def outgrown(self, trial: int, held: int, booking: int) -> None:
        if self._once.is_new("outgrown"):
            text = (
                f"Trial {trial} holds {size(held)} of GPU memory, more than its booking of {size(booking)}. "
                "The GPU has the room now; where it has not, such a trial fails. Fix: raise memory=, or book what "
                "no cap covers, such as XGBoost and child processes, with context_overhead=."
            )
            self._notices.append(Notice(text, warning=True))

    def left_idle(self, idleness: Idleness) -> None:
        self._notices.append(
            Notice(
                f"The GPUs were busy {idleness.busy:.0%} of the time, and no trial took more than "
                f"{idleness.fullest:.0%} of one's memory. per_device='auto' runs several trials on each."
            )
        )

    def waiting(self, first: QueuedTrial | None) -> None:
        """`first` is given where trials differ in size."""
        if not self._once.is_new("waiting"):
            return
        options = self._placer.options
        gpus = self._readings()
        what = "a GPU that nobody else uses" if options.shuns_others else "GPU memory"
        if first and isinstance(first.request.memory, int):
            what += f": trial {first.trial} needs {size(first.request.memory)} and its context"
        text = f"Waiting for {what}. {'; '.join(map(describe, gpus))}."
        if any(gpu.promised for gpu in gpus) and options.memory is None and not options.shuns_others:
            text += " Sweeps take turns; two that both set memory= can share a GPU."
        self._notices.append(Notice(text))

    def chosen(self, slot: Slot) -> None:
        """Explain what per_device='auto' gave this slot."""
        policy, gpu = self._placer.policy, slot.readings[0]
        survey, gpus = self._placer.surveys[slot.node], self._placer.usable(slot.node, slot.request)
        slots = policy.slots(gpu, survey, gpus, slot.request)
        limit = policy.node_limit(survey, gpus, slot.request)
        limited = limit and policy.capacity(survey, gpus, slot.request) >= limit
        pace = self._placer.paces[gpu.uuid]
        is_paced = gpu.utilization is not None and not gpu.overlapping
        if paced := is_paced and pace.limit < slots and not policy.guessing:
            if not pace.settled:
                return
            slots = pace.limit
        # Once for each count, or a sweep that hovers between two would never stop talking.
        if not self._once.is_new((slots, gpu.total, paced, policy.guessing and not limited)):
            return
        if paced:
            why = f"its idle time decides: it is {pace.busy:.0%} busy"
        elif gpu.exclusive:
            why = "it is in exclusive mode"
        elif limited and survey.host_slots and survey.host_slots <= (limit or 0):
            why = f"the host's memory holds {count(survey.host_slots, 'trial')}"
        elif limited and policy.options.n_jobs:
            why = f"n_jobs is {policy.options.n_jobs}"
        elif limited:
            cores = count(survey.cores, "core")
            why = f"this process may use {cores} (n_jobs= allows more trials than cores)"
        elif policy.guessing:
            why = "a guess, until the first trials have been measured"
        else:
            why = "its memory decides"
        if needs := policy.sizing.needs.values():
            needed = " to ".join(dict.fromkeys((size(min(needs)), size(max(needs)))))
            why = f"trials have needed {needed}, and {why}"
        cap = f"capped at {size(slot.share.cap)}" if slot.share.cap else "uncapped"
        text = f"per_device='auto': {count(slots, 'trial')} per {size(gpu.total)} GPU, {cap}; {why}."
        self._notices.append(Notice(text))

    def _readings(self) -> list[GpuReading]:
        return [gpu for survey in self._placer.surveys.values() for gpu in survey.gpus]

    def _reading(self, uuid: str) -> GpuReading | None:
        return next((gpu for gpu in self._readings() if gpu.uuid == uuid), None)
