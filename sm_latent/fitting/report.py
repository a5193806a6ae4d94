"""A fit in words, as plain text and as HTML."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape

import jax
import numpy as np

from sm_latent.errors import Finding
from sm_latent.fitting.record import Record
from sm_latent.frontends import BoundModel
from sm_latent.inference.total_variation import TotalVariation
from sm_latent.model import Params
from sm_latent.objectives import Likelihood

SMOOTHED = "the smoothed density: that of the data with the objective's noise added"
_WIDTH = 100
_SHOWN_ENTRIES, _SHOWN_PARAMETERS, _SHOWN_COLUMNS = 36, 20, 12
# In a notebook, this keeps MathJax from reading a label's dollars as mathematics.
_VERBATIM = 'class="tex2jax_ignore mathjax_ignore"'


@dataclass(frozen=True)
class Page:
    """A title, then labelled facts, parameters and findings."""

    title: str
    facts: list[tuple[str, str]]
    findings: list[Finding]
    parameters: list[tuple[str, str]] = field(default_factory=list)

    def text(self) -> str:
        def aligned(pairs: list[tuple[str, str]]) -> Iterator[str]:
            width = max(len(label) for label, _ in pairs)
            for label, value in pairs:
                yield f"  {label:{width}}  " + value.replace("\n", "\n" + " " * (width + 4))

        lines = [self.title, *aligned(self.facts)]
        if self.parameters:
            lines += ["Parameters", *aligned(self.parameters)]
        if self.findings:
            lines.append("Findings")
        for name, message in self.findings:
            indents = {"initial_indent": "  ", "subsequent_indent": "    "}
            wrapper = textwrap.TextWrapper(_WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
            lines.append(wrapper.fill(f"{name}: {message}"))
        return "\n".join(lines)

    def html(self) -> str:
        def section(title: str, pairs: list, style: str = "") -> str:
            cell = "text-align:left;vertical-align:top;white-space:pre-wrap;"
            rows = "".join(
                f'<tr><th style="{cell}">{escape(label)}</th>'
                f'<td style="{cell}{style}">{escape(value)}</td></tr>'
                for label, value in pairs
            )
            return f"<h4>{escape(title)}</h4><table>{rows}</table>" if pairs else ""

        return (
            f"<div {_VERBATIM}>{section(self.title, self.facts)}"
            f"{section('Parameters', self.parameters, 'font-family:monospace')}"
            f"{section('Findings', self.findings)}</div>"
        )


def fit_page(
    bound: BoundModel, record: Record, params: Params, distance: str | None, more: list[Finding]
) -> Page:
    """`distance` describes the total variation, and `more` holds findings made since the fit."""
    rows = f"{record.rows:,}"
    if not bound.sample.dependence.independent:
        rows += f" {bound.sample.dependence}"
    if record.empty_rows:
        rows += f", with {record.empty_rows:,} empty ones left out"
    if bound.sample.incomplete:
        rows += "; missing entries are marginalised"
    losses = f"{_latest(record, 'objective'):.5g} on training rows"
    if np.isfinite(held_out := _latest(record, "held_out")):
        losses += f", {held_out:.5g} on held-out rows"

    facts = [
        ("Method", textwrap.shorten(repr(record.objective), 90)),
        ("Search", convergence(record)),
    ]
    if record.objective._noisy:
        facts.append(("Estimates", SMOOTHED))
    facts += [("Rows", rows), ("Columns", _listed(bound.layout.names))]
    if given := bound.layout.given:
        names = [str(key) if bound.layout.labels else f"x[{key}]" for key in given.keys]
        facts.append(("Given", _listed(names)))
    if used := sorted({name for name in bound.transform if name}):
        facts.append(("Transform", f"{', '.join(used)}; parameters describe the new columns"))
    climbed = isinstance(record.objective, Likelihood)
    if climbed:
        gain = _latest(record, "likelihood_gain")
        facts.append(("Gain", f"{gain:.3g} nats a row of log-likelihood, since its first step"))
    facts += [("Objective", losses)] * (not climbed) + [
        ("Posterior", _sampler_health(bound, record))
    ]
    if distance:
        facts.append(("Total variation", distance))
    kind = "Maximum-likelihood" if climbed else "Score-matching"
    claim = "converged" if record.converged else "not converged"
    title = f"{kind} fit: {'settled, with spare weights' if record.settled else claim}"
    return Page(title, facts, [*record.findings, *more], _parameters(params))


def _listed(names: list[str]) -> str:
    more = len(names) - _SHOWN_COLUMNS
    return ", ".join(names[:_SHOWN_COLUMNS]) + (f" and {more:,} more" if more > 0 else "")


def convergence(record: Record) -> str:
    steps = len(record.history)
    outcome = "converged" if record.converged else "did not converge (see the findings)"
    outcome = "settled" if record.settled else outcome
    starts = f", from the best of {len(record.restarts)} starts" if len(record.restarts) else ""
    if isinstance(record.objective, Likelihood):
        first = int((record.history["stage"] != "likelihood").sum())
        steps, starts = steps - first, f", after {first:,} of score matching" * (first > 0) + starts
    return f"{record.method} {outcome} in {steps:,} step{'s' * (steps != 1)}{starts}"


def describe_distance(distance: TotalVariation, which: str) -> str:
    if np.isnan(distance.l1):
        return "unknown, as the density cannot be sampled"
    return (
        f"{distance.l1:.3f} to {distance.rows:,} {which} rows (floor {distance.l1_floor:.3f} ± "
        f"{distance.floor_spread:.3f}), in {', '.join(distance.worst)}"
    )


def _latest(record: Record, column: str) -> float:
    values = record.history[column].dropna()
    return float(values.iloc[-1]) if len(values) else np.nan


def _sampler_health(bound: BoundModel, record: Record) -> str:
    if not (bound.flattened.continuous or bound.sample.incomplete):
        return "summed exactly" if bound.flattened.discrete else "none, as there are no latents"
    recent = record.history.iloc[len(record.history) // 2 :].mean(numeric_only=True)
    if np.isnan(recent.acceptance):
        return "quadrature" if bound.flattened.continuous else "summed exactly"
    return (
        f"{type(record.engine).__name__}, {record.engine.chains} chains a row: acceptance "
        f"{recent.acceptance:.2f}, {recent.divergences:.2%} divergences, R-hat {recent.r_hat:.2f}"
    )


def _parameters(params: Params) -> list[tuple[str, str]]:
    leaves = [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf)
        for name, value in params.items()
        for path, leaf in jax.tree.leaves_with_path({name: value})
    ]
    pairs = [(name, _values(leaf)) for name, leaf in leaves[:_SHOWN_PARAMETERS]]
    if len(leaves) > len(pairs):
        pairs.append(("…", f"and {len(leaves) - len(pairs):,} more arrays"))
    return pairs


def _values(array: np.ndarray) -> str:
    if array.size > _SHOWN_ENTRIES:
        shape = " × ".join(map(str, array.shape))
        return f"{shape} values from {array.min():.4g} to {array.max():.4g}"
    width = max((len(f"{value:.4g}") for value in array.flat), default=0)
    return np.array2string(array, 80, formatter={"float_kind": lambda v: f"{v:{width}.4g}"})
