"""A process beside `harness watch` that tells whether a signal was sent to their whole group.

Its signals are blocked from its start, so they wait until it is asked. It removes the journal's
folder once the wrapper is gone, however that has ended.
"""

import os
import shutil
import signal
import time

_SENDERS_TIME = 0.005  # Seconds, for one that goes through the processes in turn.

if __name__ == "__main__":
    try:
        while asked := os.read(0, 1):
            time.sleep(_SENDERS_TIME)
            if has_come := asked[0] in signal.sigpending():
                signal.sigwait(asked)
            os.write(2, b"1" if has_come else b"0")
    finally:
        shutil.rmtree(os.environ["FOLDER"], ignore_errors=True)
