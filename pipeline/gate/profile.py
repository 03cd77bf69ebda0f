"""Judging one profile of a release, on recorded figures or on fresh ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.bench.load import Probe
from pipeline.bench.measure import Measurement
from pipeline.evaluate.drift_results import Verdict
from pipeline.gate.comparable import allowing_for_machines
from pipeline.gate.drift import drift_failures, drift_within_limit
from pipeline.gate.judge import DRIFT, OBJECTIVES, Check, Regression, against_baseline, within_limit
from pipeline.gate.regressions import other_speed_checks, worse_drift
from pipeline.gate.slo import measured_slo, recorded_slo
from pipeline.manifest import Manifest, Profile


def _drift(manifest: Manifest, profile: Profile) -> Verdict | None:
    return manifest.weights[profile.weights].drift


@dataclass(frozen=True)
class ProfileGate:
    """What one profile must meet. `results` are its measurement, and then the baseline's."""

    release: tuple[Manifest, Profile]
    baseline: tuple[Manifest, Profile] | None
    limits: Mapping[str, float]
    compare: Sequence[str]
    tolerance: float
    live: bool  # the results are being measured now, in turns

    @property
    def profile(self) -> Profile:
        return self.release[1]

    @property
    def compared(self) -> list[str]:
        return list(dict.fromkeys([OBJECTIVES[self.profile.workload.goal], *self.compare]))

    def _allowing_for_machines(self, checks: list[Check]) -> list[Check]:
        if self.live or not self.baseline:
            return checks
        return allowing_for_machines(checks, self.release, self.baseline, self.tolerance)

    def checks(self, results: Sequence[Measurement], rounds: Sequence[Probe] = ()) -> list[Check]:
        """Limits, comparisons, and then the release's own SLO and drift. `rounds` are live ones."""
        new, drift, served = results[0], _drift(*self.release), self.profile.served_drift
        checks = [
            drift_within_limit(metric, limit, drift, served)
            if metric in DRIFT
            else within_limit(metric, limit, new, self.live)
            for metric, limit in self.limits.items()
        ]
        if self.baseline:
            comparisons = [
                against_baseline(metric, new, results[1], self.tolerance, self.live)
                for metric in self.compared
            ]
            checks += self._allowing_for_machines(comparisons)
        if not checks:  # what a run has already checked can fail a release, but not pass it
            detail = "There is no baseline yet and no --limit, so nothing was compared"
            checks.append(
                Check(name="a limit or a baseline", outcome="inconclusive", detail=detail)
            )
        if self.profile.workload.has_slo:
            slo = self.profile.workload.slo
            checks.append(measured_slo(slo, new, rounds) if self.live else recorded_slo(slo, new))
        return checks + drift_failures(drift, served)

    def regressions(self, results: Sequence[Measurement]) -> list[Regression]:
        """The metrics that would have failed, had they been compared."""
        if not self.baseline:
            return []
        speed = other_speed_checks(results[0], results[1], self.compared, self.tolerance, self.live)
        checks = zip(speed, self._allowing_for_machines(list(speed.values())), strict=True)
        worse = {metric: check.detail for metric, check in checks if check.outcome == "fail"}
        worse |= worse_drift(_drift(*self.release), _drift(*self.baseline), self.tolerance)
        return [
            Regression(profile=self.profile.name, metric=metric, detail=detail)
            for metric, detail in worse.items()
        ]
