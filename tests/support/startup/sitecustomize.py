"""Runs first in each Python process of a `Job`, launchers included.

Importing torch makes a million lasting objects. Searching them for garbage, again and again during
the import and once more at exit, takes a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
