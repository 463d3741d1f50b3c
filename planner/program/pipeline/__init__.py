"""Orders the micro-batches and the messages of pipeline stages."""
