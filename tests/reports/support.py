from seqaudit.operations.audit.view import AuditView
from seqaudit.reports.folder import RENDERINGS

ITEM_COUNT = 120
FAST_SPEC = {"method": "search", "users": 120, "targets": 3, "min_similarity": 0.3}
VERDICTS = ["pass", "fail", "inconclusive", "not_gated"]
MARKUP_INJECTION = (
    "<script>alert(1)</script> | *a* _b_ `c` [d](e) {0} &amp; $f$ ~~g~~ @team #1 :x: www.example.com ]]> 日本"
)


def make_item_id(number):
    return f"<b>sku-{number}</b>"


def render_report(name, report):
    return RENDERINGS[name].render(AuditView(report))
