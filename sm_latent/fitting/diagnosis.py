"""`Diagnosis`: all checks of a fit, as one report."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_latent.density import Density
from sm_latent.errors import Finding
from sm_latent.fitting.record import Record
from sm_latent.fitting.report import SMOOTHED, Page, convergence, describe_distance
from sm_latent.inference.findings import data_failures, local_optima
from sm_latent.inference.mixing import DRAWS, mixing_findings, row_mixing
from sm_latent.inference.tails import EXPLAIN_TAILS, tail_findings
from sm_latent.inference.total_variation import MODEL_DRAWS, TotalVariation, draw_samples
from sm_latent.objectives import Likelihood


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Print it, or read its parts. `"ties" in diagnosis` asks for a finding by its name.

    `chains` has the R-hat, ESS and share of divergences of some training rows, worst first, and
    is None if nothing is sampled. `total_variation` is to the training rows if none were held out.
    """

    converged: bool
    findings: list[Finding]
    chains: pd.DataFrame | None
    total_variation: TotalVariation
    _page: Page

    @property
    def ok(self) -> bool:
        """Whether the fit converged and no check found anything."""
        return self.converged and not self.findings

    def __contains__(self, name: str) -> bool:
        return any(finding.name == name for finding in self.findings)

    def __repr__(self) -> str:
        return self._page.text()

    def _repr_html_(self) -> str:
        return self._page.html()


def diagnose(density: Density, record: Record, seed: int) -> Diagnosis:
    bound, chains = density._bound, row_mixing(density, seed)
    rows, which = bound.sample, "training"
    if record.held_out is not None:
        rows, which = record.held_out, "held-out"
    samples = draw_samples(density, rows, seed)
    distance, draws = samples.report(seed), samples.draws.reshape(-1, bound.layout.width)
    draws = bound.units.encode(draws[: max(MODEL_DRAWS, len(samples.rows))])

    found = [
        *record.findings,
        *(mixing_findings(chains) if chains is not None else []),
        *distance.findings,
        *data_failures(bound, record.objective, draws),
        *local_optima(record.restarts),
        *poor_fit(record, distance, which),
        *record.solution(bound, bound.sample).serial_findings(),
    ]
    climbed = isinstance(record.objective, Likelihood)
    if not (record.objective._noisy or any(one.name in EXPLAIN_TAILS for one in found)):
        found += tail_findings(bound, samples, not climbed)
    named: dict[str, Finding] = {}
    for finding in found:  # The first of each name stays.
        named.setdefault(finding.name, finding)
    findings = list(named.values())

    facts = [("Convergence", convergence(record)), *_chain_facts(chains)]
    facts.append(("Total variation", describe_distance(distance, which)))
    if bound.sample.incomplete:
        share = np.isnan(bound.sample.rows()).mean()
        assumption = f"assumes that they are missing {'' if climbed else 'completely '}at random"
        facts.append(
            ("Missing entries", f"{share:.1%} of cells are marginalised, which {assumption}")
        )
    if record.objective._noisy:
        facts.append(("Estimates", SMOOTHED))
    count = f"{len(findings)} finding{'s' * (len(findings) > 1)}" if findings else "no findings"
    page = Page(f"Diagnosis: {count}", facts, [], findings)
    return Diagnosis(record.converged, findings, chains, distance, page)


def poor_fit(record: Record, distance: TotalVariation, which: str) -> list[Finding]:
    if not distance.above_floor:
        return []
    remedy = "less noise or a richer model" if record.objective._noisy else "a richer model"
    message = (
        f"The model's draws differ from the {which} rows by more than chance, most in "
        f"{', '.join(distance.worst)}. Deal with any other finding first, then try {remedy}."
    )
    return [Finding("poor fit", message)]


def _chain_facts(chains: pd.DataFrame | None) -> list[tuple[str, str]]:
    if chains is None or chains.empty:
        return [("Chains", "none, as no latent is sampled")]

    def worst(values: pd.Series, style: str) -> str:
        return ", ".join(f"{value:{style}} in row {row}" for row, value in values.items())

    diverging = chains.divergences[chains.divergences > 0].nlargest(3)
    share = f"{chains.divergences.mean():.2%} of transitions"
    return [
        ("Chains", f"{len(chains)} training rows, {DRAWS} draws a chain"),
        ("Largest R-hat", worst(chains.r_hat.nlargest(3), ".3f")),
        ("Smallest ESS", worst(chains.ess.nsmallest(3), ".0f")),
        ("Divergences", f"{share}: {worst(diverging, '.1%')}" if len(diverging) else "none"),
    ]
