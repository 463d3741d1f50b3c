"""Changes the plan in mid-run, when what is measured drifts from what was predicted."""
