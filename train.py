"""The same as `crosstrain train`: python train.py [CONFIG] [key.path=value ...]"""

import sys

from framework.host.system import restart_with_hash_seed

if __name__ == "__main__":
    # Python starts this file once more, so put code of your own below this line.
    restart_with_hash_seed()
    from framework.cli import main

    main(["train", *sys.argv[1:]])
