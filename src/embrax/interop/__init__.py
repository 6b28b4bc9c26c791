"""Turning PyTorch modules into embrax ones."""

import sys

from embrax.interop.runtime import modules, program, sizes, trees

# The pickles of release 0.1 name the classes of these files without `runtime`.
for _file in (modules, program, sizes, trees):
    sys.modules[_file.__name__.replace(".runtime", "")] = _file
