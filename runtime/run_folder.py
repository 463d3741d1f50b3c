"""The folder that a run writes."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from realplan.planner.cost.timeline import Timeline
from realplan.planner.plan import Plan
from realplan.planner.report.trace import chrome_trace
from realplan.planner.spec.errors import InputError
from realplan.planner.spec.files import check_writable, write_text
from realplan.planner.spec.hf_config import read_config
from realplan.runtime.model.source import INDEX_NAME

_CONTENTS = (
    "plan.yaml",
    "metrics.jsonl",
    "rollouts.jsonl",
    "validation.jsonl",
    "tensorboard",
    "trace.json",
    "logs",
    "actor",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Checks the place, and writes nothing yet."""
        self.path, self.logs, self.actor = path, path / "logs", path / "actor"
        self.actor_draft = path.resolve() / ".actor-draft"
        self._curves: SummaryWriter | None = None
        check_writable(path / "metrics.jsonl")
        if taken := [name for name in _CONTENTS if (path / name).exists()]:
            raise self._taken(taken[0])

    def create(self, plan: Plan) -> None:
        try:
            self.logs.mkdir(parents=True)
        except FileExistsError:
            raise self._taken("logs") from None
        self.actor_draft.mkdir(exist_ok=True)
        plan.save(self.path / "plan.yaml")

    def append(self, name: str, lines: Sequence[dict[str, Any]]) -> None:
        if lines:
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)

    def append_metrics(self, line: dict[str, Any]) -> None:
        self.append("metrics.jsonl", [line])
        self._curves = self._curves or SummaryWriter(self.path / "tensorboard")
        for name, value in line.items():
            if name != "step":
                self._curves.add_scalar(name, value, line["step"])
        self._curves.flush()

    def publish_actor(self, files: dict[str, str], source: Path, tokenizer: Any, dtype: str) -> None:
        """Complete the workers' weights to a model folder, and only then let it replace the earlier one."""
        draft, earlier = self.actor_draft, self.path / ".actor-earlier"
        size_bytes = sum((draft / name).stat().st_size for name in set(files.values()))
        index = {"metadata": {"total_size": size_bytes}, "weight_map": dict(sorted(files.items()))}
        config = {key: value for key, value in read_config(source).items() if key != "torch_dtype"}
        config["dtype"] = "float32" if dtype == "fp32" else "bfloat16"
        write_text(draft / INDEX_NAME, json.dumps(index, indent=2))
        write_text(draft / "config.json", json.dumps(config, indent=2))
        if (source / "generation_config.json").exists():
            shutil.copyfile(source / "generation_config.json", draft / "generation_config.json")
        tokenizer.save_pretrained(draft)
        if self.actor.exists():
            self.actor.rename(earlier)
        draft.rename(self.actor)
        shutil.rmtree(earlier, ignore_errors=True)
        draft.mkdir()

    def close(self, timeline: Timeline) -> None:
        if self._curves:
            self._curves.close()
        shutil.rmtree(self.actor_draft, ignore_errors=True)
        write_text(self.path / "trace.json", chrome_trace(timeline))

    def _taken(self, name: str) -> InputError:
        return InputError(
            f"{self.path}: already holds a run ({name}), which is never overwritten; choose another --out"
        )
