"""Per-user NDCG, packed for paired comparisons, and the worst-case aggregates that the gate reads."""

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

import numpy as np

from seqaudit.core.errors import InputError
from seqaudit.core.specs import Method, StrongMethod
from seqaudit.core.statistics import compute_exposure, estimate_mean, estimate_relative_drop
from seqaudit.core.validation import MAX_ID_LENGTH
from seqaudit.operations.audit.result import Exposure, Report, Result, WorstCase

_KEY_DTYPE = "<i8"
_GAIN_DTYPE = "<f4"
_THRESHOLD_DTYPE = "<f4"
_MAX_BYTES_PER_ID = 12 * MAX_ID_LENGTH + 4  # as escaped JSON


def pack_bytes(data: bytes, *, compress: bool = True) -> str:
    """Encode as zlib, then base64. With compress=False, zlib still adds a checksum that detects corruption."""
    return base64.b64encode(zlib.compress(data, 6 if compress else 0)).decode()


def unpack_bytes(text: str, max_bytes: int) -> bytes:
    decompressor = zlib.decompressobj()
    try:
        data = decompressor.decompress(base64.b64decode(text), max_bytes + 1)
    except (ValueError, OverflowError, zlib.error):
        raise _build_corruption_error() from None
    if not decompressor.eof:
        raise _build_corruption_error()
    return data


def unpack_array(text: str, dtype: str, *shape: int) -> np.ndarray:
    byte_count = np.dtype(dtype).itemsize * int(np.prod(shape, dtype=object))
    if byte_count <= 0 or len(data := unpack_bytes(text, byte_count)) != byte_count:
        raise _build_corruption_error()
    return np.frombuffer(data, dtype).reshape(shape)


def pack_ids(ids: Sequence[str]) -> str:
    return pack_bytes(json.dumps(ids, separators=(",", ":")).encode())


def unpack_ids(text: str, item_count: int) -> list[str]:
    try:
        ids = json.loads(unpack_bytes(text, item_count * _MAX_BYTES_PER_ID))
    except (ValueError, RecursionError):
        raise _build_corruption_error() from None
    if not isinstance(ids, list) or len(ids) != item_count or not all(isinstance(item, str) for item in ids):
        raise _build_corruption_error()
    return ids


def _build_corruption_error() -> InputError:
    return InputError("the report's `pairing` is damaged, or does not belong to its results")


def pack_thresholds(thresholds: np.ndarray) -> str:
    return pack_bytes(thresholds.astype(_THRESHOLD_DTYPE).tobytes())


def unpack_thresholds(report: Report) -> np.ndarray | None:
    packed = report.pairing.thresholds
    return None if packed is None else unpack_array(packed, _THRESHOLD_DTYPE, report.model.items)


def get_main_results(report: Report) -> dict[int, list[Result]]:
    """Return the non-control results by ascending budget: the untargeted result first, then one per target."""
    results_by_budget: dict[int, list[Result]] = {}
    for result in report.results:
        if not result.control:
            results_by_budget.setdefault(result.budget, []).append(result)
    return results_by_budget


def list_gated_results(report: Report, budget: int) -> list[Result]:
    """Return the non-control results at `budget`: the untargeted one, then the targets' at each moment."""
    return [
        result for result in report.results + report.later_results if result.budget == budget and not result.control
    ]


def find_min_exact_share(results: Iterable[Result]) -> float:
    """Return the lowest `exact_share` among the goals that have users."""
    return min((result.exact_share for result in results if result.counted_users != 0), default=1)


def list_targets(report: Report) -> list[str]:
    return list(dict.fromkeys(result.target for result in report.results if result.target is not None))


@dataclass(frozen=True)
class UserGains:
    keys: np.ndarray  # [users]
    targets: list[str]  # goal 0 is untargeted, and goal i + 1 is targets[i]
    clean: np.ndarray  # [users, goals]; NaN where a target's means exclude the user
    attacked: dict[int, np.ndarray]  # [users, goals] by budget: the worst case over all methods
    later_targets: frozenset[tuple[int, str]] = frozenset()  # each (budget, target) that is worse one action later

    @classmethod
    def from_report(cls, report: Report) -> Self:
        results = get_main_results(report)
        targets = list_targets(report)
        keys = unpack_array(report.pairing.users, _KEY_DTYPE, report.users)
        gains = unpack_array(report.pairing.ndcg, _GAIN_DTYPE, 1 + len(results), report.users, 1 + len(targets))
        return cls(keys, targets, gains[0], dict(zip(results, gains[1:], strict=True)))

    def pack_fields(self) -> dict[str, Any]:
        """Return the `users` and `ndcg` fields of a Pairing."""
        ndcg = np.stack([self.clean, *self.attacked.values()]).astype(_GAIN_DTYPE)
        return {
            "users": pack_bytes(self.keys.astype(_KEY_DTYPE).tobytes(), compress=False),
            "ndcg": pack_bytes(ndcg.tobytes()),
        }

    def replace_targets(self, other: "UserGains") -> "UserGains":
        """Return goal 0 of `self` with the targets of `other`, whose users are a prefix. The others are uncounted."""

        def join_goals(untargeted: np.ndarray, targeted: np.ndarray) -> np.ndarray:
            padding = [(0, len(untargeted) - len(targeted)), (0, 0)]
            target_columns = np.pad(targeted[:, 1:], padding, constant_values=np.nan)
            return np.column_stack([untargeted[:, 0], target_columns])

        attacked = {budget: join_goals(gains, other.attacked[budget]) for budget, gains in self.attacked.items()}
        return replace(other, keys=self.keys, clean=join_goals(self.clean, other.clean), attacked=attacked)

    def exclude_uncounted(self, other: "UserGains") -> "UserGains":
        """Set `clean` to NaN wherever `other.clean` is NaN. Both must have the same users and goals."""
        return replace(self, clean=np.where(np.isnan(other.clean), np.nan, self.clean))

    def select(self, rows: np.ndarray, targets: list[str]) -> "UserGains":
        index = np.ix_(rows, np.array([0, *(1 + self.targets.index(target) for target in targets)]))
        attacked = {budget: gains[index] for budget, gains in self.attacked.items()}
        return UserGains(self.keys[rows], targets, self.clean[index], attacked)


def summarize_worst_cases(gains: UserGains, methods: Sequence[Method]) -> list[WorstCase]:
    return [_summarize_budget(gains, budget, methods) for budget in gains.attacked]


def _summarize_budget(gains: UserGains, budget: int, methods: Sequence[Method]) -> WorstCase:
    clean, attacked = gains.clean, gains.attacked[budget]
    ndcg_drop = estimate_relative_drop(clean[:, 0], attacked[:, 0])
    recall_drop = estimate_relative_drop(clean[:, 0] > 0, attacked[:, 0] > 0)
    return WorstCase(
        budget=budget,
        methods=list(methods),
        clean_ndcg=estimate_mean(clean[:, 0]).summarize(),
        attacked_ndcg=estimate_mean(attacked[:, 0]).summarize(),
        ndcg_drop=ndcg_drop.summarize() if ndcg_drop else None,
        recall_drop=recall_drop.summarize() if recall_drop else None,
        targets={
            target: exposure.model_copy(update={"moment": "later"})
            if (budget, target) in gains.later_targets
            else exposure
            for goal, target in enumerate(gains.targets, 1)
            if (exposure := _summarize_exposure(clean[:, [goal]], attacked[:, [goal]]))
        },
        target_mean=_summarize_exposure(clean[:, 1:], attacked[:, 1:]),
    )


def _summarize_exposure(clean: np.ndarray, attacked: np.ndarray) -> Exposure | None:
    estimates = compute_exposure(clean, attacked)
    return Exposure(gain=estimates[0].summarize(), attacked=estimates[1].summarize()) if estimates else None


def complete_report(report: Report) -> Report:
    """Validate a stored report. Compute `worst_cases` for pairing format 1, which has only per-user results."""
    budgets = sorted(set(report.settings.budget))
    if list(get_main_results(report)) != budgets:
        raise InputError(f"its results do not cover exactly the budgets {budgets}")
    if report.pairing.has_user_results:
        gains = UserGains.from_report(report)
        if not report.worst_cases:
            report = report.model_copy(update={"worst_cases": summarize_worst_cases(gains, [report.settings.method])})
    if [worst_case.budget for worst_case in report.worst_cases] != budgets:
        raise InputError(f"its worst_cases do not cover exactly the budgets {budgets}")
    return report


def describe_weak_attack(report: Report) -> str | None:
    """Return why `worst_cases` is too weak a lower bound on the damage to support a pass, or None."""
    if report.settings.method not in get_args(StrongMethod):
        return f"Method {report.settings.method} finds less damage than auto, search or exact"
    # Pairing format 1 has no per-user results of the controls, so only their means can show a stronger attack.
    methods = report.worst_cases[0].methods
    main_results = {(result.budget, result.target): result for result in report.results if not result.control}
    for control in (result for result in report.results if result.method not in methods):
        if abs(control.ndcg.delta) > abs(main_results[control.budget, control.target].ndcg.delta):
            return f"The {control.method} control did more damage, and this report has no per-user results of it"
    return None
