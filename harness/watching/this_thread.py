"""What the calling thread is in the midst of."""

import threading
from collections.abc import Callable, Sequence


class _ThisThread(threading.local):
    depth = 0  # Of calls of watched graphs. Compiled code that runs in one is a part of it.
    is_compiling = False
    # While Dynamo's bytecode is run again, what answers its call of the graph.
    answer: Callable[[Sequence[object]], object] | None = None
    # These two count what is done with CUDA graphs.
    captures = 0
    replays = 0


this_thread = _ThisThread()
