"""Records work as CUDA graphs, which replay its kernels with one launch."""

from collections.abc import Callable

import torch

Work = Callable[[], None]


class GraphRecorder:
    """Stands in for a recorder without a GPU, where replaying is running the work again."""

    def run_and_record(self, work: Work) -> Work:
        """Do the work once, and return a function that does it again on the same addresses."""
        work()
        return work


class CudaGraphRecorder(GraphRecorder):
    """Records graphs that share their scratch memory, which is freed with the last of them."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._pool = stream, torch.cuda.graph_pool_handle()

    def run_and_record(self, work: Work) -> Work:
        # Recording runs nothing. The run before it lets Triton compile, and NCCL connect.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # torch frees a stream's cuBLAS workspace with any one graph that was recorded on it, while others may still
        # use it. Without a workspace at hand, the recording takes one from this recorder's own pool.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        torch._C._cuda_clearCublasWorkspaces()
        return graph.replay
