"""The text summary of an attack. Item ids are not escaped."""

from seqaudit.core.records import Edit
from seqaudit.operations.attack.result import AttackResult


def format_headline(result: AttackResult) -> str:
    goal = f"Promoting {result.target}" if result.target is not None else f"Demoting {result.next_item}"
    guard = f" against a guard of depth {result.guard_depth}" if result.guard_depth else ""
    moment = ", one action later" if result.moment == "later" else ""
    return f"{goal} with {result.method}{guard}{moment} ({'exact' if result.exact else 'not exact'})"


def format_edits(result: AttackResult) -> list[str]:
    return [_format_edit(edit) for edit in result.edits] or ["no legal edit was found that helps the attacker"]


def build_comparison_rows(result: AttackResult) -> list[tuple[str, str, str]]:
    """Return rows of (label, clean value, attacked value)."""
    return [
        ("history", " ".join(result.sequence), " ".join(result.polluted)),
        ("rank", str(result.clean_rank or "hidden"), str(result.attacked_rank or "hidden")),
        (f"NDCG@{result.k}", f"{result.ndcg.clean:.3f}", f"{result.ndcg.attacked:.3f}"),
        (f"top {result.k}", " ".join(result.top_before), " ".join(result.top_after)),
    ]


def _format_edit(edit: Edit) -> str:
    items = {"substitute": f"{edit.old} -> {edit.new}", "insert": edit.new, "delete": edit.old}[edit.op]
    similarity = "" if edit.similarity is None else f" (similarity {edit.similarity:.2f})"
    return f"{edit.op} {items} at position {edit.position}{similarity}"
