"""The experiment behind Tables 3 to 6 of "Defending Substitution-Based Profile Pollution Attacks", on any log.

Each model and each audit is saved to a file, so a rerun skips the completed ones.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, get_args

from pydantic import ValidationError

from seqaudit.attacks.sampling import POPULARITY_GROUPS
from seqaudit.checkpoints.native import read_native
from seqaudit.core.errors import InputError
from seqaudit.core.files import lock_output, matches_signature, reject_foreign_files, write_text
from seqaudit.core.formatting import format_count
from seqaudit.core.progress import Progress, prefix_progress
from seqaudit.core.records import Record
from seqaudit.data.interactions import Interactions
from seqaudit.models.architectures import Architecture
from seqaudit.models.devices import choose_device, full_precision
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.result import Report, Result, TargetGroup
from seqaudit.operations.audit.run import run_audit
from seqaudit.operations.harden.fine_tuning import fine_tune
from seqaudit.operations.harden.spec import HardenSpec, TablesSpec
from seqaudit.operations.train.run import run_training, write_training_report
from seqaudit.operations.train.spec import TrainSpec
from seqaudit.reports.folder import LOCK_FILE
from seqaudit.reports.pages import escape_markdown
from seqaudit.training.outputs import REPORT_SUFFIX, TrainingOutputs, reserve_outputs
from seqaudit.training.report import format_table
from seqaudit.training.spec import Defense

TABLES_FILE = "tables.md"
_TABLES_SIGNATURE = rb"Each cell is NDCG@10 / Recall@10 "
Audits = Mapping[tuple[Architecture, Defense], Report]
Row = Result | TargetGroup
_UNTARGETED = "untargeted"
_GOALS = {"U": _UNTARGETED, "T": "all"}


@full_precision()
def run_tables(data: Interactions, spec: TablesSpec, directory: Path, device: str, progress: Progress) -> str:
    with lock_output(directory / LOCK_FILE, directory):
        if not matches_signature(directory / TABLES_FILE, _TABLES_SIGNATURE):
            reject_foreign_files([directory / TABLES_FILE])
        _register_experiment(directory, data, spec)
        experiment = _Experiment(data, spec, directory, device, progress)
        defenses: list[Defense] = ["none", *spec.defense]
        text = format_tables(
            {(arch, defense): experiment.load_or_run_audit(arch, defense) for arch in spec.arch for defense in defenses}
        )
        write_text(directory / TABLES_FILE, text)
    return text


def _register_experiment(directory: Path, data: Interactions, spec: TablesSpec) -> None:
    """Write experiment.json, or validate the run against the existing one.

    Only `spec.arch` and `spec.defense` may differ. Any other change would mix two experiments in one table.
    """
    record = _ExperimentRecord(
        data=data.summary.model_dump(exclude={"name"}), settings=spec.model_dump(exclude={"arch", "defense"})
    )
    path = directory / "experiment.json"
    if not path.exists():
        # An experiment writes experiment.json first, so any model or audit files that exist now are foreign.
        names = product(get_args(Architecture), get_args(Defense))
        reject_foreign_files(file for arch, defense in names for file in directory.glob(f"{arch}-{defense}.*"))
        write_text(path, record.model_dump_json())
    elif not record.is_compatible_with(path):
        raise InputError(f"{directory} contains a run with different data or settings: choose another directory")


class _ExperimentRecord(Record):
    """The contents of experiment.json."""

    format: Literal[1] = 1
    data: dict[str, Any]
    settings: dict[str, Any]

    def is_compatible_with(self, path: Path) -> bool:
        """Compare with the record at `path`, which lacks any notes and fields that were added after its release."""
        try:
            stored = self.model_validate_json(path.read_bytes())
            stored_settings = TablesSpec.model_validate(stored.settings)
        except ValidationError:
            return False
        return (
            stored_settings == TablesSpec.model_validate(self.settings)
            and all(note in self.data["notes"] for note in stored.data.pop("notes", []))
            and stored.data.items() <= self.data.items()
        )


@dataclass(frozen=True)
class _Experiment:
    data: Interactions
    spec: TablesSpec
    directory: Path
    device: str
    progress: Progress

    def load_or_run_audit(self, arch: Architecture, defense: Defense) -> Report:
        """Audit the model trained with `defense`, using the undefended model's legal substitutes."""
        path = self.directory / f"{arch}-{defense}.audit.json"
        if not path.exists():
            original = self._load_or_train(arch)
            model = original if defense == "none" else self._load_or_harden(arch, defense, original)
            fields = self.spec.model_dump(include={"method", "budget", "users", "seed"})
            controls = ["paper", "simalter"] if defense == "none" else ["paper"]
            fields |= {"protocol": "sampled", "controls": controls, "examples": 0}
            progress = prefix_progress(self.progress, f"{arch}, {defense}")
            plan = AuditPlan.from_fields(fields, None, None)
            report = run_audit(model, self.data, original, plan, progress, reports_reach=False)
            write_text(path, report.model_dump_json())
        return Report.model_validate_json(path.read_bytes())

    def _load_or_train(self, arch: Architecture) -> Recommender:
        outputs = TrainingOutputs(self.directory / f"{arch}-none.safetensors")
        if not outputs.get_sibling_path(REPORT_SUFFIX).exists():
            spec = TrainSpec(arch=arch, **self.spec.model_dump(include={"max_len", "time_limit", "seed"}))
            with reserve_outputs(outputs.model) as reserved_outputs:
                run_training(self.data, spec, self.device, reserved_outputs, prefix_progress(self.progress, arch))
        return read_native(outputs.model, choose_device(self.device))

    def _load_or_harden(self, arch: Architecture, defense: Defense, original: Recommender) -> Recommender:
        outputs = TrainingOutputs(self.directory / f"{arch}-{defense}.safetensors")
        if not outputs.get_sibling_path(REPORT_SUFFIX).exists():
            fields = self.spec.model_dump(include={"budget", "max_accuracy_loss", "seed"})
            spec = HardenSpec(defense=defense, time_limit=self.spec.defense_time_limit, **fields)
            progress = prefix_progress(self.progress, f"{arch}, {defense}")
            with reserve_outputs(outputs.model) as reserved_outputs:
                assert reserved_outputs is not None
                write_training_report(
                    fine_tune(original, self.data, spec, reserved_outputs, progress),
                    self.data,
                    reserved_outputs,
                    progress,
                )
        return read_native(outputs.model, choose_device(self.device))


def format_tables(audits: Audits) -> str:
    first_report = next(iter(audits.values()))
    methods: list[str] = list(dict.fromkeys(["paper", first_report.settings.method]))
    groups = [group.capitalize() for group in POPULARITY_GROUPS]
    sections = {
        "Table 3. Under attack": format_table(
            ("Model", "Before", "simalter", *methods), _format_attack_rows(audits, methods)
        ),
        "Table 4. Change under attack, by defense": format_table(
            ("Model", "Defense", *methods), _format_defense_rows(audits, methods)
        ),
        "Table 5. Change for targets by popularity, as a mean over the architectures": format_table(
            ("Defense", "Attack", *groups), _format_popularity_rows(audits, methods)
        ),
        "Table 6. By architecture": format_table(
            ("Model", "Defense", "Attack", "Performance", "Untargeted", *groups),
            _format_architecture_rows(audits, methods),
        ),
    }
    introduction = (
        f"Each cell is NDCG@10 / Recall@10 under the sampled protocol, on {first_report.users:,} users. "
        "U is untargeted, and T the mean over the targets. An attack has at most "
        f"{format_count(first_report.results[0].budget, 'substitution')}, at "
        f"similarity {first_report.settings.min_similarity:g} in the undefended model."
    )
    inconclusive_notes = [
        f"**Inconclusive for {arch}, {defense}:** {escape_markdown(finding.message)}"
        for (arch, defense), report in audits.items()
        for finding in report.findings
        if finding.level == "inconclusive"
    ]
    return (
        "\n\n".join(
            [introduction, *inconclusive_notes, *(f"### {title}\n\n{body}" for title, body in sections.items())]
        )
        + "\n"
    )


def _format_attack_rows(audits: Audits, methods: list[str]) -> Iterator[list[str]]:
    for (arch, defense), report in audits.items():
        for letter, goal in _GOALS.items() if defense == "none" else ():
            attacked = [_format_cell("attacked", _find_row(report, method, goal)) for method in ("simalter", *methods)]
            yield [f"{arch} ({letter})", _format_cell("clean", _find_row(report, methods[0], goal)), *attacked]


def _format_defense_rows(audits: Audits, methods: list[str]) -> Iterator[list[str]]:
    for arch in dict.fromkeys(arch for arch, _ in audits):
        for letter, goal in _GOALS.items():
            for (report_arch, defense), report in audits.items():
                if report_arch == arch:
                    yield [
                        f"{arch} ({letter})",
                        defense,
                        *(_format_cell("delta", _find_row(report, method, goal)) for method in methods),
                    ]


def _format_popularity_rows(audits: Audits, methods: list[str]) -> Iterator[list[str]]:
    for defense in dict.fromkeys(defense for _, defense in audits):
        reports = [report for (_, report_defense), report in audits.items() if report_defense == defense]
        for method in methods:
            cells = (
                _format_cell("delta", *(_find_row(report, method, group) for report in reports))
                for group in POPULARITY_GROUPS
            )
            yield [defense, method, *cells]


def _format_architecture_rows(audits: Audits, methods: list[str]) -> Iterator[list[str]]:
    for (arch, defense), report in audits.items():
        for method in methods:
            rows = [_find_row(report, method, goal) for goal in (_UNTARGETED, *POPULARITY_GROUPS)]
            yield [arch, defense, method, _format_cell("clean", rows[0]), *(_format_cell("delta", row) for row in rows)]


def _find_row(report: Report, method: str, goal: str) -> Row | None:
    rows: list[Row] = [result for result in report.results if result.goal == goal]
    rows += [group for group in report.target_groups if group.group == goal]
    return next((row for row in rows if row.method == method), None)


def _format_cell(field_name: str, *rows: Row | None) -> str:
    """Format the mean of `field_name` over `rows`. A row is None if its popularity group has no target."""
    if not (present_rows := [row for row in rows if row]):
        return "none"
    means = (fmean(getattr(getattr(row, metric), field_name) for row in present_rows) for metric in ("ndcg", "recall"))
    return " / ".join(f"{mean:+.3f}" if field_name == "delta" else f"{mean:.3f}" for mean in means)
