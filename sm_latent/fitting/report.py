"""A fit in words, as plain text and as HTML."""

import textwrap
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from sm_latent.errors import Finding
from sm_latent.fitting.record import Record
from sm_latent.frontends import BoundModel
from sm_latent.inference.total_variation import TotalVariation
from sm_latent.model import Params
from sm_latent.model.parameters import named_leaves
from sm_latent.objectives import Likelihood
from sm_latent.posterior import Orthant

SMOOTHED = "the smoothed density: that of the data with the objective's noise added"
_WIDTH = 96  # Of a paragraph, without its indent.
_SHOWN_ENTRIES = 36  # Of a longer array, only the range is shown.
# In a notebook, this keeps MathJax from reading a label's dollars as mathematics.
_VERBATIM = 'class="tex2jax_ignore mathjax_ignore"'
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;"

Pairs = Sequence[tuple[str, str]]  # Of a label and a text.


class Page(NamedTuple):
    """A title, then labelled facts, parameters and findings."""

    title: str
    facts: Pairs
    parameters: Pairs
    findings: list[Finding]

    def text(self) -> str:
        lines = []
        for title, pairs in self._sections():
            lines.append(title)
            width = max(len(label) for label, _ in pairs)
            for label, value in pairs:
                if pairs is self.findings:
                    line = textwrap.fill(f"{label}: {value}", _WIDTH, break_on_hyphens=False)
                    lines.append("  " + line.replace("\n", "\n    "))
                else:
                    lines.append(
                        f"  {label:{width}}  " + value.replace("\n", "\n    " + " " * width)
                    )
        return "\n".join(lines)

    def html(self) -> str:
        parts = []
        for title, pairs in self._sections():
            font = "font-family:monospace" if pairs is self.parameters else ""
            rows = "".join(
                f'<tr><th style="{_CELL}">{escape(label)}</th>'
                f'<td style="{_CELL}{font}">{escape(value)}</td></tr>'
                for label, value in pairs
            )
            parts.append(f"<h4>{escape(title)}</h4><table>{rows}</table>")
        return f"<div {_VERBATIM}>{''.join(parts)}</div>"

    def _sections(self) -> list[tuple[str, Pairs]]:
        titles = self.title, "Parameters", "Findings"
        return [(title, pairs) for title, pairs in zip(titles, self[1:], strict=True) if pairs]


def fit_page(
    bound: BoundModel, record: Record, params: Params, distance: str, more: list[Finding]
) -> Page:
    """`distance` describes the total variation, and `more` holds findings made since the fit."""
    layout, sample = bound.layout, bound.sample
    rows = f"{record.rows:,}"
    groups = sample.group_labels.name if sample.groups else None
    if groups is not None:
        rows += f" in groups of {groups!r}"
    if not sample.dependence.independent and groups != sample.dependence.columns.get(
        "clusters", ""
    ):
        rows += f" {sample.dependence}"
    rows += ", with sampling weights" * sample.dependence.weighted
    if record.empty_rows:
        rows += f", with {record.empty_rows:,} empty ones left out"
    if sample.incomplete:
        rows += "; missing entries are marginalised"
    latest = record.history.ffill().tail(1).mean(numeric_only=True)  # Or NaN, with no steps.
    losses = f"{latest.objective:.5g} on training rows"
    if np.isfinite(latest.held_out):
        losses += f", {latest.held_out:.5g} on held-out rows"
    kind, outcome = "Score-matching", {"Objective": losses}
    if isinstance(record.objective, Likelihood):
        kind = "Posterior-mode" if bound.prior else "Maximum-likelihood"
        if record.averaged or _led(record):  # With draws, only the objective's change is known.
            gain = (
                f"{latest.likelihood_gain:.3g} nats a row of log-likelihood, since its first step"
            )
            outcome = {"Gain": gain}
    used = ", ".join(sorted(set(filter(None, bound.transform))))

    facts = {  # Those that are empty are left out.
        "Method": _short(repr(record.objective)),
        "Chosen": record.reason and f"because {record.reason}",
        "Search": convergence(record),
        "Estimates": SMOOTHED if record.objective._noisy else "",
        "Priors": bound.prior and "`summary` is a normal approximation, and `sample_params` is not",
        "Rows": rows,
        "Columns": _short(", ".join(layout.names)),
        "Given": _short(
            ", ".join(str(key) if layout.labels else f"x[{key}]" for key in layout.given.keys)
        ),
        "Transform": used and f"{used}; parameters describe the new columns",
        **outcome,
        "Posterior": _sampler_health(bound, record),
        "Total variation": distance,
    }
    claim = "converged" if record.converged else "not converged"
    return Page(
        f"{kind} fit: {'settled, with spare weights' if record.settled else claim}",
        [(label, text) for label, text in facts.items() if text],
        [
            (path, _values(leaf))
            for name in params
            for path, leaf in named_leaves({name: params[name]}).items()
        ],
        record.findings + more,
    )


def convergence(record: Record) -> str:
    steps = len(record.history)
    outcome = "converged" if record.converged else "did not converge (see the findings)"
    starts = f", from the best of {len(record.restarts)} starts" if len(record.restarts) else ""
    if led := _led(record):
        steps, starts = steps - led, f", after {led:,} of score matching{starts}"
    outcome = "settled" if record.settled else outcome
    return f"{record.method} {outcome} in {steps:,} step{'s' * (steps != 1)}{starts}"


def _led(record: Record) -> int:
    """The steps of score matching that went before a likelihood."""
    climbed = isinstance(record.objective, Likelihood)
    return sum(record.history.stage != "likelihood") if climbed else 0


def describe_distance(distance: TotalVariation, which: str) -> str:
    if np.isnan(distance.l1):
        return "unknown, as no rows like these can be drawn"
    return (
        f"{distance.l1:.3f} to {distance.rows:,} {which} rows (floor {distance.l1_floor:.3f} ± "
        f"{distance.floor_spread:.3f}), in {', '.join(distance.worst)}"
    )


def _short(text: str) -> str:
    return textwrap.shorten(text, _WIDTH)


def _sampler_health(bound: BoundModel, record: Record) -> str:
    if not (bound.flattened.continuous or bound.sample.incomplete):
        return "summed exactly" if bound.flattened.discrete else "none, as there are no latents"
    recent = record.history.iloc[len(record.history) // 2 :].mean(numeric_only=True)
    if np.isnan(recent.acceptance):
        rule = "weighted points" if isinstance(record.engine, Orthant) else "quadrature"
        return rule if bound.flattened.continuous else "summed exactly"
    unit = "group" if bound.grouped else "row"
    return (
        f"{type(record.engine).__name__}, {record.engine.chains} chains a {unit}: acceptance "
        f"{recent.acceptance:.2f}, {recent.divergences:.2%} divergences, R-hat {recent.r_hat:.2f}"
    )


def _values(array: np.ndarray) -> str:
    if array.size > _SHOWN_ENTRIES:
        shape = " × ".join(map(str, array.shape))
        return f"{shape} values from {array.min():.4g} to {array.max():.4g}"
    width = max((len(f"{value:.4g}") for value in array.flat), default=0)
    return np.array2string(array, 80, formatter={"float_kind": lambda v: f"{v:{width}.4g}"})
