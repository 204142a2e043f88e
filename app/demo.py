"""`seqaudit demo`: trains a model on synthetic data, then attacks and audits it over HTTP."""

import tempfile
from pathlib import Path

from rich.console import Console

import seqaudit
from app.local_service import run_local_service
from seqaudit.cli.terminal import print_attack, print_report
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.operations.attack.result import AttackResult
from seqaudit.operations.audit.result import Report
from workers.processes import interrupt_on_termination

_USER_COUNT = 2000
_ITEM_COUNT = 300
_EPOCHS = 10
_AUDIT_FIELDS = {"users": 500, "targets": 3}


def _read_first_history(log: Path) -> list[str]:
    data = seqaudit.load_data(log)
    return [data.items[code] for code in data.codes[: data.offsets[1]]]


def run_demo() -> None:
    console = Console(highlight=False)
    interrupt_on_termination()
    with (
        tempfile.TemporaryDirectory(prefix="seqaudit-demo-") as directory,
        run_local_service(Path(directory, "service")) as service,
    ):
        log, checkpoint = Path(directory, "generated.csv"), Path(directory, "generated-sasrec.safetensors")
        console.print(f"Started a temporary service at {service.client.base_url}")
        console.print(f"Training a small SASRec on generated data: {_USER_COUNT:,} users, {_ITEM_COUNT} items")
        with console.status("Training"):
            write_synthetic_log(log, user_count=_USER_COUNT, item_count=_ITEM_COUNT, seed=0)
            seqaudit.train(log, out=checkpoint, arch="sasrec", epochs=_EPOCHS, width=32, max_len=20)
        with console.status("Uploading"):
            model = service.upload("/models", "checkpoint", checkpoint)
            dataset = service.upload("/datasets", "data", log)

        console.rule("POST /attack: one edit to one generated history")
        response_body = service.post("/attack", json={"model": model, "sequence": _read_first_history(log)})
        print_attack(AttackResult.model_validate(response_body))

        console.rule(f"POST /audit: {_AUDIT_FIELDS['users']} generated users")
        with console.status("Auditing"):
            report = Report.model_validate(
                service.run_job("/audit", {"model": model, "dataset": dataset, **_AUDIT_FIELDS})
            )
        print_report(report)
    console.print("\nThe data was generated, so these metrics say nothing about any real recommender.")
    console.print("For your own: seqaudit audit MODEL DATA --out report, or seqaudit serve")
