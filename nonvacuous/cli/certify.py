"""`nonvacuous certify`."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nonvacuous.cli import common
from nonvacuous.cli.common import remark, resumable, say, suggest
from nonvacuous.core.errors import InputError
from nonvacuous.progress import display

_training = functools.partial(Option, rich_help_panel="Training and the certificate")
_SHARE = "The part of the rows that gives the prior, scaling and classes, outside the bound."
# A bound above this is explained unasked.
_POOR = 0.25
# A class with under this part of an equal share is rare. The overall error says little about it.
_RARE = 0.5
_RISKS = "error, balanced-error, class-error=VALUE; or for a quantity absolute=CAP or squared=CAP."


def certify(
    data: common.Data,
    label: Annotated[
        str | None,
        Option(metavar="NAME", help="The labels' column or array.", show_default="a usual name, or the last"),
    ] = None,
    hidden: Annotated[
        str | None,
        Option(
            metavar="WIDTHS",
            help="The hidden layers; '' for a linear model.",
            show_default="'' or 64,64, chosen on the prior's rows",
        ),
    ] = None,
    seed: common.Seed = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder to write.", show_default="runs/DATA")
    ] = None,
    overwrite: common.Overwrite = False,
    explain: Annotated[
        bool, Option("--explain", help="Say what the bound is made of, even if it is good.")
    ] = False,
    plot: common.Plot = False,
    single_draw: common.OneDraw = False,
    draws: common.Draws = None,
    ignore: common.Ignore = None,
    text: common.Text = None,
    header: common.Header = None,
    decimal: common.Decimal = None,
    skip: common.Skip = None,
    exact_labels: common.ExactLabels = False,
    data_dir: common.DataDir = None,
    prior: Annotated[
        str, _training(metavar="KIND", help="learnt, or init for the initialisation.")
    ] = "learnt",
    prior_share: Annotated[float | None, _training(help=_SHARE, show_default="0.5, or 0.1 with init")] = None,
    delta: Annotated[float | None, _training(help=common.DELTA, show_default="0.035")] = None,
    trials: Annotated[int | None, _training(help=common.TRIALS, show_default="a million")] = None,
    steps: Annotated[int | None, _training(help=common.STEPS, show_default="2,000 to 20,000")] = None,
    group: Annotated[
        str | None,
        Option(metavar="NAME", help="The column that names each row's patient, or other independent source."),
    ] = None,
    risk: Annotated[str, Option("--risk", metavar="RISK", help=_RISKS)] = "error",
    holdout: Annotated[
        bool, Option("--holdout", help="Certify and keep the ordinary network, which is often tightest.")
    ] = False,
    charset: common.Charset = None,
    delimiter: common.Delimiter = None,
    sheet: common.Sheet = None,
    missing_labels: common.MissingLabels = None,
    missing: common.Missing = None,
    header_rows: common.HeaderRows = None,
    skip_last: common.SkipLast = None,
    day_first: common.DayFirst = None,
    first_year: common.FirstYear = None,
    independent: Annotated[
        bool,
        Option("--independent", help="Your word that the rows are independent, whatever the checks see."),
    ] = False,
) -> None:
    """Train an MLP on your own data, and certify its error, or another risk, on new examples.

    An interrupted run resumes when the same command is given again.
    """
    widths, mark = None if hidden is None else _widths(hidden), common.decimal_mark(decimal)
    given = {"prior": prior, "prior_share": prior_share, "delta": delta, "trials": trials, "steps": steps}
    given["draws"] = common.draws_wanted(single_draw, draws)
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}

    from nonvacuous.runs.class_names import with_labels
    from nonvacuous.runs.files import CERTIFICATE
    from nonvacuous.runs.schema import Layout
    from nonvacuous.tables.certifying import finished_run
    from nonvacuous.tables.options import Options
    from nonvacuous.tables.preparation import prepare_file
    from nonvacuous.tables.reading import Reading
    from nonvacuous.wording.summary import class_errors

    if plot:
        if holdout:
            raise InputError("--plot draws the PAC-Bayes training, and --holdout has none.")
        # Without matplotlib this fails now, and not after training.
        from nonvacuous.plots import check_figure_free, save_training_figure

    out, title = Path("runs", Path(data).resolve().stem) if out is None else out, f"{data}, seed {seed}"
    if plot:
        check_figure_free(out)
    settings = Options(widths, seed=seed, risk=risk, holdout=holdout, independent=independent, **chosen)
    layout = Layout(header, header_rows, skip, skip_last, charset, common.delimiter_mark(delimiter), sheet)
    reading = Reading(
        label=label,
        ignore=tuple(ignore or ()),
        text=tuple(text or ()),
        group=group,
        decimal=mark,
        day_first=day_first,
        first_year=first_year,
        missing=tuple(missing or ()),
        missing_labels=missing_labels,
        exact_labels=exact_labels,
    )
    table = prepare_file(data, layout, reading, settings, data_dir)
    for sentence in table.said:
        remark(sentence)
    kept = not overwrite and (out / CERTIFICATE).exists()
    with resumable(), display(f"{title}: {len(table.examples.y):,} rows") as progress:
        run = finished_run(table, settings, out, overwrite, progress)
    certificate = run.certificate
    if kept:
        remark(f"{out} already holds this run, so it is kept.")
        for sentence in table.warnings:
            if sentence not in certificate.warnings:
                remark(f"Warning: {sentence}")
    say(with_labels(certificate, run.encoding))
    sizes = [each["n"] for each in certificate.classes]
    guess = certificate.guessing_error or (certificate.maximum if risk != "error" else 0)
    if explain or certificate.bound >= min(_POOR * certificate.maximum, guess):
        lines = [line for line in certificate.explain().splitlines() if not line.startswith("Warning:")]
        say(with_labels("\n".join(["", *lines]), run.encoding))
    elif risk == "error" and sizes and min(sizes) < _RARE * sum(sizes) / len(sizes):
        advice = "To certify a rare class's error, give --risk class-error=VALUE."
        say(with_labels("\n".join(["", *class_errors(certificate), advice]), run.encoding))
    if plot:
        say(f"\nIts training is drawn in {save_training_figure(run, title, out)}")
    say("")
    suggest("Check it with:", "verify", out, "--data", data_dir or data)
    suggest("Use it with:  ", "predict", out, "NEW_DATA")
    suggest("Show it with: ", "report", out, "--out", "report.html")


def _widths(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"--hidden must list the layers' widths, such as 64,64, not {text!r}.") from None
