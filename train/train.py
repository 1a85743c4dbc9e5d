"""`accelerate launch train/train.py CONFIG [key=value ...]`: the same as `misstep train`."""

import sys

from misstep.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
