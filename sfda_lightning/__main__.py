"""Entry point for ``python -m sfda_lightning`` and for torchrun."""

import sys

from sfda_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main())
