"""Make our tightest certificates for images and text, and write them beside the published ones.

    python -m experiments.records.run --ablation

Each run goes to OUT/NAME/. A finished run is kept, an interrupted one resumes, and one that fails stops no
other. OUT/records.md is written anew from all the certificates there.

The records are listed in settings.py, and steps.py has the library's calls that make one.
"""

import nonvacuous as nv
from experiments import shared
from experiments.records import steps, tasks
from experiments.records.page import page, read_results
from experiments.records.settings import ABLATION, RECORDS

NAMES = [record.name for record in RECORDS]


def main() -> int:
    parser = shared.argument_parser("records", __doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--ablation", action="store_true", help="run the ablation too")
    parser.add_argument("--no-training", action="store_true", help="only write the table")
    shared.add_seed(parser)
    tasks.add_folder_options(parser)
    parser.add_argument("--fashion-dir", help="Fashion-MNIST's four files; default: download them")
    options = parser.parse_args()
    for name in options.names:
        if name not in NAMES:
            raise nv.InputError(f"Unknown record {name!r}. Choose from: {', '.join(NAMES)}.")

    out = options.out
    folders = tasks.Folders(options.cifar_dir, options.sst_dir, options.features_dir, options.fashion_dir)
    wanted = [record for record in RECORDS if record.name in (options.names or NAMES)]
    jobs = steps.jobs(wanted, out, options.seed, folders)
    if options.ablation:
        jobs += steps.jobs(ABLATION, out / "ablation", options.seed, folders)
    all_made = options.no_training or shared.finish_long_jobs(jobs)

    results, records_read = read_results(out, RECORDS)
    ablation, ablation_read = read_results(out / "ablation", ABLATION)
    shared.write_page(out / "records.md", page(results, ablation))
    return 0 if all_made and records_read and ablation_read else 2


if __name__ == "__main__":
    shared.run_script(main)
