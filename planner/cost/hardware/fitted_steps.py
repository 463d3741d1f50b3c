"""Holds what benchmarks/fit_steps.py fitted. docs/benchmarks.md credits the measurements."""

from realplan.planner.cost.hardware.constants import Driver, Overheads
from realplan.planner.spec.layout import Engine

DRIVER = Driver(
    call_s=0.323,
    padded_token_s=6.16e-08,
    stream_share=0.873,
    wake_byte_s=51100000000.0,
    sync_s=0.533,
    sync_byte_s=20500000000.0,
)

ENGINES: dict[Engine, Overheads] = {
    "megatron": Overheads(
        unfused_traffic=2.03,
        logit_traffic_bytes=17.0,
        exposed_share=0.485,
        step_s=0.00152,
        sequence_s=1e-05,
        tp_layer_s=2.76e-05,
        micro_batch_s=0.0228,
        host_copy_share=0.103,
    ),
    "fsdp": Overheads(
        unfused_traffic=1.49,
        logit_traffic_bytes=17.0,
        exposed_share=0.485,
        block_wait_s=0.00161,
        micro_batch_s=0.0228,
        host_copy_share=0.316,
    ),
    "vllm": Overheads(
        unfused_traffic=1.57,
        logit_traffic_bytes=24.0,
        step_s=0.00118,
        sequence_s=3.57e-05,
        tp_layer_s=3.3e-05,
        eager_operation_s=4.38e-05,
    ),
    "sglang": Overheads(
        unfused_traffic=1.57,
        logit_traffic_bytes=24.0,
        step_s=0.000927,
        sequence_s=2.24e-05,
        tp_layer_s=3.3e-05,
        eager_operation_s=4.38e-05,
    ),
}

STEP_RANGE = (0.788, 1.32)
