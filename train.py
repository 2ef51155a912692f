"""One run, with the flags of CoOp's train.py. See `python train.py --help`."""

import sys

from aptune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
