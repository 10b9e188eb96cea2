"""The bitlathe command as it runs on a CPU without bfloat16."""

import torch

from bitlathe.app.cli.main import main
from bitlathe.core import preparation

if __name__ == "__main__":
    preparation.fast_dtype = lambda _: torch.float32
    main()
