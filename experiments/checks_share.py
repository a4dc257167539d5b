"""Measure how much of `reproduce T-600` goes to the checks for dependent rows, within one run.

python experiments/checks_share.py --out results/commands
"""

import argparse
import contextlib
import cProfile
import pstats
import runpy
import sys
import tempfile
import time
from pathlib import Path

from harness import as_script, processor, write

CHECK = "signs_of_dependence"


def main(out: Path) -> bool:
    profile = cProfile.Profile(time.process_time)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SystemExit):
        sys.argv = ["nonvacuous", "reproduce", "T-600", "--out", folder]
        profile.runcall(runpy.run_module, "nonvacuous", run_name="__main__")
    measured = pstats.Stats(profile).get_stats_profile()
    check = measured.func_profiles[CHECK]
    text = (
        "# The checks for dependent rows in `reproduce T-600`\n\n"
        "Written by `experiments/checks_share.py` on {cores} cores ({processor}), ".format(**processor())
        + "from one run under Python's profiler. "
        f"The checks were called {check.ncalls} times, and took {check.cumtime:.1f} s of its "
        f"{measured.total_tt:.0f} s of processor time: {check.cumtime / measured.total_tt:.1%}.\n"
    )
    write(out, {"checks.md": text})
    print(text)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/commands"), help="default: runs/commands")
    as_script(lambda: main(**vars(parser.parse_args())))
