"""Sets what a run's log measured beside what the cost model predicts for it."""
