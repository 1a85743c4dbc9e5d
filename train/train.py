"""`accelerate launch train/train.py CONFIG [key=value ...]`: the same as `misstep train`."""

import os
import sys

from misstep.cli.main import main

if __name__ == "__main__":
    # By default accelerate gives even a lone process one thread, which would leave the other cores idle.
    is_alone = "ACCELERATE_MIXED_PRECISION" in os.environ and "LOCAL_RANK" not in os.environ
    if is_alone and os.environ.get("OMP_NUM_THREADS") == "1":
        del os.environ["OMP_NUM_THREADS"]
    sys.exit(main(["train", *sys.argv[1:]]))
