"""`nonvacuous certify`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nonvacuous.cli import arguments
from nonvacuous.cli.output import remark, resumable, say, suggest
from nonvacuous.core.errors import InputError
from nonvacuous.progress import display

if TYPE_CHECKING:
    from nonvacuous import Certificate, Run

_training = functools.partial(Option, rich_help_panel="Training and the certificate")
_SHARE = "The part of the rows that gives the prior, scaling and classes, outside the bound."
# A bound above this part of its maximum is explained unasked.
_POOR = 0.25
# A class with under this part of an equal share is rare. The overall error says little about it.
_RARE = 0.5
_RISKS = "error, balanced-error, class-error=VALUE; or for a quantity absolute=CAP or squared=CAP."


def certify(
    data: arguments.Data,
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
    seed: arguments.Seed = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder to write.", show_default="runs/DATA")
    ] = None,
    overwrite: arguments.Overwrite = False,
    explain: Annotated[
        bool, Option("--explain", help="Say what the bound is made of, even if it is good.")
    ] = False,
    plot: arguments.Plot = False,
    single_draw: arguments.SingleDraw = False,
    draws: arguments.Draws = None,
    ignore: arguments.Ignore = None,
    text: arguments.Text = None,
    header: arguments.Header = None,
    decimal: arguments.Decimal = None,
    skip: arguments.Skip = None,
    exact_labels: arguments.ExactLabels = False,
    data_dir: arguments.DataDir = None,
    prior: Annotated[
        str, _training(metavar="KIND", help="learnt, or init for the initialisation.")
    ] = "learnt",
    prior_share: Annotated[float | None, _training(help=_SHARE, show_default="0.5, or 0.1 with init")] = None,
    delta: Annotated[float | None, _training(help=arguments.DELTA, show_default="0.035")] = None,
    trials: Annotated[int | None, _training(help=arguments.TRIALS, show_default="a million")] = None,
    steps: Annotated[int | None, _training(help=arguments.STEPS, show_default="2,000 to 20,000")] = None,
    group: Annotated[
        str | None,
        Option(metavar="NAME", help="The column that names each row's patient, or other independent source."),
    ] = None,
    risk: Annotated[str, Option("--risk", metavar="RISK", help=_RISKS)] = "error",
    holdout: Annotated[
        bool, Option("--holdout", help="Certify and keep the ordinary network, which is often tightest.")
    ] = False,
    charset: arguments.Charset = None,
    delimiter: arguments.Delimiter = None,
    sheet: arguments.Sheet = None,
    missing_labels: arguments.MissingLabels = None,
    missing: arguments.Missing = None,
    header_rows: arguments.HeaderRows = None,
    skip_last: arguments.SkipLast = None,
    day_first: arguments.DayFirst = None,
    first_year: arguments.FirstYear = None,
    independent: Annotated[
        bool,
        Option("--independent", help="Your word that the rows are independent, whatever the checks see."),
    ] = False,
) -> None:
    """Train an MLP on your own data, and certify its error, or another risk, on new examples.

    An interrupted run resumes when the same command is given again.
    """
    from nonvacuous.runs.files import CERTIFICATE
    from nonvacuous.runs.schema import Layout
    from nonvacuous.tables.certifying import finished_run
    from nonvacuous.tables.options import Options
    from nonvacuous.tables.preparation import prepare_file
    from nonvacuous.tables.reading import Reading

    options = Options(
        hidden=None if hidden is None else _widths(hidden),
        prior=prior,
        prior_share=prior_share,
        seed=seed,
        steps=steps,
        draws=arguments.draws_wanted(single_draw, draws) or 0,
        risk=risk,
        holdout=holdout,
        independent=independent,
        **arguments.given(delta=delta, trials=trials),
    )
    layout = Layout(
        header=header,
        header_rows=header_rows,
        skip=skip,
        skip_last=skip_last,
        charset=charset,
        delimiter=arguments.delimiter_mark(delimiter),
        sheet=sheet,
    )
    reading = Reading(
        label=label,
        ignore=tuple(ignore or ()),
        text=tuple(text or ()),
        group=group,
        decimal=arguments.decimal_mark(decimal),
        day_first=day_first,
        first_year=first_year,
        missing=tuple(missing or ()),
        missing_labels=missing_labels,
        exact_labels=exact_labels,
    )
    if out is None:
        out = Path("runs", Path(data).resolve().stem)
    if plot:
        if holdout:
            raise InputError("--plot draws the PAC-Bayes training, and --holdout has none.")
        # Without matplotlib this fails now, and not after training.
        from nonvacuous.plots import check_figure_free, save_training_figure

        check_figure_free(out)

    table = prepare_file(data, layout, reading, options, data_dir)
    for sentence in table.said:
        remark(sentence)
    kept = not overwrite and (out / CERTIFICATE).exists()
    title = f"{data}, seed {seed}"
    with resumable(), display(f"{title}: {len(table.examples.y):,} rows") as progress:
        run = finished_run(table, options, out, overwrite, progress)

    if kept:
        remark(f"{out} already holds this run, so it is kept.")
        for sentence in table.warnings:
            if sentence not in run.certificate.warnings:
                remark(f"Warning: {sentence}")
    _show(run, risk, explain)
    if plot:
        say(f"\nIts training is drawn in {save_training_figure(run, title, out)}")
    say("")
    suggest("Check it with:", "verify", out, "--data", data_dir or data)
    suggest("Use it with:  ", "predict", out, "NEW_DATA")
    suggest("Show it with: ", "report", out, "--out", "report.html")


def _show(run: "Run", risk: str, explain: bool) -> None:
    """Print the certificate, and then whatever its reader must know to judge it."""
    from nonvacuous.runs.class_names import with_labels
    from nonvacuous.wording.summary import class_errors

    certificate = run.certificate
    lines = [str(certificate)]
    if explain or _is_poor(certificate, risk):
        # The certificate has shown the warnings.
        explanation = [line for line in certificate.explain().splitlines() if not line.startswith("Warning:")]
        lines += ["", *explanation]
    elif risk == "error" and _has_a_rare_class(certificate):
        advice = "To certify a rare class's error, give --risk class-error=VALUE."
        lines += ["", *class_errors(certificate), advice]
    say(with_labels("\n".join(lines), run.encoding))


def _is_poor(certificate: "Certificate", risk: str) -> bool:
    """Whether the bound is high, or no better than guessing."""
    if certificate.guessing_error:
        return certificate.bound >= min(_POOR * certificate.maximum, certificate.guessing_error)
    # If guessing never errs, the rows have one class. That is expected only of one class's error.
    return risk == "error" or certificate.bound >= _POOR * certificate.maximum


def _has_a_rare_class(certificate: "Certificate") -> bool:
    sizes = [figures["n"] for figures in certificate.classes]
    return bool(sizes) and min(sizes) < _RARE * sum(sizes) / len(sizes)


def _widths(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"--hidden must list the layers' widths, such as 64,64, not {text!r}.") from None
