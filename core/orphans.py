"""A server whose parent was killed would hold its port for ever.

`python -m watchnext.core.orphans PARENT MODULE…` runs a module that stops when that process has.
"""

import os
import runpy
import signal
import sys
import threading
import time


def stop_with(parent: int) -> None:
    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow, daemon=True).start()


if __name__ == "__main__":
    stop_with(int(sys.argv[1]))
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
