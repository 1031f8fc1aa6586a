"""The command line."""

import signal
import sys

from moorage.core import launch

launch.begin()

# A reload that is asked for while the server starts must wait for its handler, or it would end the process.
if "serve" in sys.argv[1:4] and hasattr(signal, "SIGHUP"):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
