"""Holds what benchmarks/fit_steps.py fitted. docs/cost-model.md credits the measurements."""

from realplan.planner.cost.hardware.constants import Driver, Overheads
from realplan.planner.spec.layout import Engine

DRIVER = Driver(
    call_s=1.0,
    padded_token_s=1e-7,
    host_copy_share=0.3,
    stream_share=0.6,
    wake_byte_s=5e10,
    sync_s=0.5,
    sync_byte_s=2e10,
)

ENGINES: dict[Engine, Overheads] = {
    "megatron": Overheads(2.0, 20.0, 0.5, micro_batch_s=0.01),
    "fsdp": Overheads(2.0, 20.0, 0.5, micro_batch_s=0.01),
    "vllm": Overheads(1.57, 24.0, step_s=1e-3, sequence_s=3e-5, tp_layer_s=2.76e-05, eager_operation_s=5e-5),
    "sglang": Overheads(1.57, 24.0, step_s=1e-3, sequence_s=3e-5, tp_layer_s=2.76e-05, eager_operation_s=5e-5),
}

STEP_RANGE = (0.8, 1.3)
