"""Real-size steps through the TPU's and the GPU's compilers. `make compile` runs these."""

import os

# The rest of the suite trades the compiler's optimisations for time.
os.environ["XLA_FLAGS"] = ""
