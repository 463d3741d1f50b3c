"""Shows what a rehearsal found, beside the prediction."""

from collections.abc import Mapping
from typing import Any

from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.cost.step.rounding import describe_need, rough_gib
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Instruction
from realplan.planner.report.blocks import Block, Paragraph, Row, Table, View
from realplan.planner.report.headline import memory_warnings
from realplan.planner.report.terminal import gibibytes
from realplan.planner.rules import device_bytes, fits
from realplan.planner.units import GIB

_ROUNDING_GIB = 0.01


class Rehearsal(View):
    """Sets what a rehearsal found beside the prediction. Get one from `realplan.rehearse`."""

    def __init__(
        self,
        prediction: Prediction,
        peak_bytes: Mapping[int, Mapping[Instruction, int]],
        overhead_bytes: Values,
        messages: int,
    ) -> None:
        """Sum up `peak_bytes`, which has each played rank's peak of tensors in each instruction."""
        self._prediction, self._peak_bytes, self._messages = prediction, peak_bytes, messages
        tensor_bytes = {rank: max(peaks.values()) for rank, peaks in peak_bytes.items()}
        self.ranks = sorted(peak_bytes)
        self.peak_tensor_gib = max(tensor_bytes.values()) / GIB
        self.predicted_peak_tensor_gib = float(prediction.peak_tensor_gib)
        # With the allowances that the prediction makes for the allocator, the context and the communicators.
        self.peak_memory_gib = (
            max(device_bytes(size, float(overhead_bytes[rank])) for rank, size in tensor_bytes.items()) / GIB
        )
        limit_bytes = prediction.memory_limit_gib * GIB
        has_room = all(fits(size, overhead_bytes[rank], limit_bytes) for rank, size in tensor_bytes.items())
        self.fits = bool(prediction.fits and has_room)

    def to_dict(self) -> dict[str, Any]:
        keys = "fits", "peak_tensor_gib", "predicted_peak_tensor_gib", "peak_memory_gib"
        calls = {
            label: {"device": rank, "peak_tensor_gib": rehearsed_gib, "predicted_peak_tensor_gib": predicted_gib}
            for label, rank, rehearsed_gib, predicted_gib in self._runs()
        }
        return {
            **self._prediction.summary(),
            **{key: getattr(self, key) for key in keys},
            "memory_limit_gib": self._prediction.memory_limit_gib,
            "memory_headroom_gib": self._prediction.memory_limit_gib - self.peak_memory_gib,
            "near_memory_limit": bool(self._warnings()),
            "ranks": self.ranks,
            "messages": self._messages,
            "calls": calls,
        }

    def _runs(self) -> list[tuple[str, int, float, float]]:
        """Return for each run its label, its fullest played device, and the rehearsed and the predicted GiB."""
        rows = []
        for run, predicted in self._prediction.run_peaks.items():
            sizes = {rank: peaks[run] for rank, peaks in self._peak_bytes.items() if run in peaks}
            rank = max(sizes, key=sizes.__getitem__)
            rows.append((run.label, rank, sizes[rank] / GIB, float(predicted.tensor_bytes) / GIB))
        return rows

    def _blocks(self) -> list[Block]:
        peaks = f"{gibibytes(self.peak_tensor_gib)} rehearsed, {gibibytes(self.predicted_peak_tensor_gib)} predicted"
        rows = [
            Row([label, str(rank), f"{own_gib:,.4g}", f"{predicted_gib:,.4g}", f"{own_gib / predicted_gib:.0%}"])
            for label, rank, own_gib, predicted_gib in self._runs()
        ]
        played = (
            f"Played {len(self.ranks):,} of the ranks. None leaks, and the {self._messages:,} messages among them "
            "pass under NCCL's rules."
        )
        return [
            Paragraph(f"Peak of tensors: {peaks}", "title"),
            Table(["run", "device", "rehearsed GiB", "predicted GiB", "share"], rows),
            Paragraph(played),
            Paragraph(self._verdict(), "plain" if self.fits else "alarm"),
            *(Paragraph(warning, "alarm") for warning in self._warnings()),
        ]

    def _warnings(self) -> list[str]:
        """Warn where the rehearsed or the predicted peak is close to the limit."""
        peak_gib = max(self.peak_memory_gib, self._prediction.peak_memory_gib)
        return memory_warnings(self._prediction, peak_gib) if self.fits else []

    def _verdict(self) -> str:
        needed, limit = self.peak_memory_gib, self._prediction.memory_limit_gib
        share = f"{describe_need(needed, limit)} of {rough_gib(limit)}"
        sizes = f"with the allowances for the allocator and NCCL, a device needs {share}"
        excess_gib = needed - self._prediction.peak_memory_gib
        too_low = f"The prediction is {gibibytes(excess_gib)} too low"
        if self.fits:
            return f"It fits: {sizes}." + (f" {too_low}." if excess_gib > _ROUNDING_GIB else "")
        if self._prediction.fits:
            return f"It does not fit: {sizes}. {too_low}; search again with cluster.memory_gib lowered by that much."
        if needed > limit:
            return f"It does not fit: {sizes}. 'realplan search' finds a plan that does."
        return f"'realplan run' refuses it, since by the prediction it does not fit: {self._prediction.shortfall()}."
