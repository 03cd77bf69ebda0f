"""Several servers on one GPU, none of them short of KV cache."""

from pipeline.checkpoint.shape import Shape
from pipeline.recipe import Workload

OPEN_LOOP_ROOM = 3  # a goodput search holds more requests at once than the closed loop does


def ample_pool(shape: Shape, workload: Workload, streams: int, longest: int, context: int) -> int:
    """Bytes of KV cache that the workload never fills. `longest` is a request's tokens."""
    if workload.goal == "goodput" or workload.rate:
        streams = max(streams, 16) * OPEN_LOOP_ROOM
    return 2 * shape.kv_values * max(streams * (longest + 128), context + 256)
