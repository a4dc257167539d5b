"""Fill the table of Dziugaite and Roy (2017), from any folder. The script itself is table/run.py."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this file's folder on the path, but the package `experiments` lies in its parent.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from experiments.shared import run_script
    from experiments.table.run import main

    run_script(main)
