"""Holds what benchmarks/fit_steps.py fitted. docs/accuracy.md credits the measurements."""

from realplan.planner.cost.hardware.constants import Driver, Overheads
from realplan.planner.spec.layout import Engine

DRIVER = Driver(
    call_s=0.322,
    padded_token_s=6.15e-08,
    stream_share=0.876,
    wake_byte_s=50400000000.0,
    sync_s=0.471,
    sync_byte_s=13700000000.0,
)

ENGINES: dict[Engine, Overheads] = {
    "megatron": Overheads(
        unfused_traffic=2.09,
        logit_traffic_bytes=17.1,
        exposed_share=0.486,
        step_s=0.00152,
        sequence_s=1e-05,
        tp_layer_s=2.76e-05,
        micro_batch_s=0.0235,
        host_copy_share=0.121,
    ),
    "fsdp": Overheads(
        unfused_traffic=1.5,
        logit_traffic_bytes=17.1,
        exposed_share=0.486,
        block_wait_s=0.00161,
        micro_batch_s=0.0235,
        host_copy_share=0.335,
    ),
    "vllm": Overheads(
        unfused_traffic=1.57,
        logit_traffic_bytes=24.0,
        step_s=0.00118,
        sequence_s=3.55e-05,
        tp_layer_s=3.26e-05,
        eager_operation_s=4.31e-05,
    ),
    "sglang": Overheads(
        unfused_traffic=1.57,
        logit_traffic_bytes=24.0,
        step_s=0.00096,
        sequence_s=2.24e-05,
        tp_layer_s=3.26e-05,
        eager_operation_s=4.31e-05,
    ),
}

STEP_RANGE = (0.794, 1.31)
