"""`seqaudit init`, and the CI jobs that it writes. Paths are passed as variables, so that no shell evaluates them."""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from seqaudit.core.errors import InputError
from seqaudit.core.files import write_text
from seqaudit.core.formatting import quote_value

if TYPE_CHECKING:
    from seqaudit.operations.audit.result import Report

_TORCH_COMMENT = "# On a runner with an NVIDIA GPU, remove the next line to get the CUDA build of torch."
_INSTALL_TORCH_COMMAND = "pip install torch --index-url https://download.pytorch.org/whl/cpu"
# Paths and URLs have different syntax for extras, so the second command adds the extra to the installed package.
_INSTALL_COMMAND = (
    'pip install -- "${SEQAUDIT_SOURCE:?set it to a path or git URL of seqaudit}" && pip install "seqaudit[onnx]"'
)
_AUDIT_COMMAND = (
    'seqaudit audit --require-gate --out seqaudit-report --policy="$SEQAUDIT_POLICY" --baseline="$SEQAUDIT_BASELINE" '
    '-- "$SEQAUDIT_MODEL" "$SEQAUDIT_DATA"'
)


def add_init(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "report", metavar="REPORT", type=Path, nargs="?", help="an audit report from which to derive limits and targets"
    )
    parser.add_argument(
        "--policy", metavar="FILE", default=JobInputs.policy, help="the file to write (default: %(default)s)"
    )
    parser.add_argument("--force", action="store_true", help="overwrite existing files")
    ci_group = parser.add_argument_group("CI job options")
    ci_group.add_argument(
        "--ci", choices=[*CI_JOBS, "none"], default="github", help="the CI system (default: %(default)s)"
    )
    ci_group.add_argument("--install", metavar="SOURCE", help="where pip gets seqaudit: a path, or a git+https:// URL")
    for name in ("model", "data", "baseline"):
        default = getattr(JobInputs, name)
        ci_group.add_argument(
            f"--{name}", metavar="FILE", default=default, help="its path in CI (default: %(default)s)"
        )
    parser.set_defaults(run=_run_init)


def _run_init(args: argparse.Namespace) -> int:
    from seqaudit.operations.audit.output import load_report
    from seqaudit.operations.audit.starter_policy import describe_ineffective_limits, render_starter_policy

    report = args.report and load_report(args.report)
    files = {Path(args.policy): render_starter_policy(report)}
    job_inputs = JobInputs(model=args.model, data=args.data, policy=args.policy, baseline=args.baseline)
    if args.ci in CI_JOBS:
        path, render_job = CI_JOBS[args.ci]
        files[path] = render_job(job_inputs, args.install)
    if not args.force and (existing_paths := [path for path in files if path.exists()]):
        raise InputError(f"{existing_paths[0]} exists: pass --force to replace it")
    for path, text in files.items():
        write_text(path, text)
        print(f"Wrote {path}")
    for note in describe_ineffective_limits(report) if report else ():
        print(f"Note: {note}")
    print("Next:", *(f"- {step}" for step in _generate_next_steps(args, report)), sep="\n")
    return 0


def _generate_next_steps(args: argparse.Namespace, report: Report | None) -> Iterator[str]:
    from seqaudit.operations.audit.output import resolve_report_path

    policy, baseline = shlex.quote(args.policy), shlex.quote(args.baseline)
    if report is None:
        yield f"Audit the model that you trust: seqaudit audit MODEL DATA --policy {policy} --out trusted"
        yield "That audit has no baseline yet, so it exits with code 3."
    report_path = resolve_report_path(args.report).as_posix() if report else "trusted/report.json"
    if Path(report_path).resolve() != Path(args.baseline).resolve():
        yield f"Keep the trusted report as the baseline: cp {shlex.quote(report_path)} {baseline}"
    if report and report.pairing.format == 1:
        yield "This report contains item embeddings and per-user results. Audit again for one that is safe to commit."
    yield f"Gate a new model: seqaudit audit MODEL DATA --policy {policy} --baseline {baseline} --out report"
    if report and report.settings.eligible_items:
        yield "The baseline was audited with eligible_items: add --eligible-items with the current list."
    if report and report.settings.attacker_items and "attacker_items" not in report.pairing.item_lists:
        yield "The baseline was audited with attacker_items: add --attacker-items with the same list."
    if (
        report
        and report.pairing.format == 1
        and (similarity := report.pairing.similarity)
        and similarity.vectors is None
    ):
        yield "The catalog's vectors are too large for a report: add --similarity-from with the baseline's model."
    if args.ci in CI_JOBS:
        yield f"The CI job audits {args.model} on {args.data}. Edit those paths, and add any flags that they need."
        if not args.install:
            yield "Set the CI variable SEQAUDIT_SOURCE to where pip gets seqaudit: a path, or a git+https:// URL."


@dataclass(frozen=True)
class JobInputs:
    model: str = "model.safetensors"
    data: str = "interactions.csv"
    policy: str = "seqaudit.toml"
    baseline: str = "seqaudit-baseline.json"


def render_github_job(inputs: JobInputs, source: str | None) -> str:
    variables = _format_variables(inputs, source)
    if expressions := [text for text in variables.values() if "${{" in text]:
        raise InputError(f"GitHub would evaluate {quote_value(expressions[0])}: rename it")
    variables.setdefault("SEQAUDIT_SOURCE", '"${{ vars.SEQAUDIT_SOURCE }}"')
    environment = "\n".join(f"      {name}: {text}" for name, text in variables.items())
    return f"""name: seqaudit
on: pull_request
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-latest
    env:
{environment}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      {_TORCH_COMMENT}
      - run: {_INSTALL_TORCH_COMMAND}
      - run: '{_INSTALL_COMMAND}'
      # Fetch or train the model and the log here, if the repository does not contain them.
      - run: '{_AUDIT_COMMAND}'
      - if: always() && hashFiles('seqaudit-report/report.md') != ''
        run: cat seqaudit-report/report.md >> "$GITHUB_STEP_SUMMARY"
      # report.html, examples.jsonl and pairing.json contain user data, so they are not uploaded.
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: seqaudit-report
          path: |
            seqaudit-report/report.md
            seqaudit-report/report.sarif
            seqaudit-report/junit.xml
"""


def render_gitlab_job(inputs: JobInputs, source: str | None) -> str:
    variables = _format_variables(inputs, source).items()
    environment = "\n".join(f"    {name}: {{value: {text}, expand: false}}" for name, text in variables)
    return f"""# Add this file to the `include` of .gitlab-ci.yml.
seqaudit:
  # Every pipeline has this stage, and it runs before any deployment. GitLab needs a job in another stage too.
  stage: .pre
  image: python:3.14
  variables:
{environment}
  script:
    {_TORCH_COMMENT}
    - {_INSTALL_TORCH_COMMAND}
    - '{_INSTALL_COMMAND}'
    # Fetch or train the model and the log here, if the repository does not contain them.
    - '{_AUDIT_COMMAND}'
  # report.html, examples.jsonl and pairing.json contain user data, so they are not uploaded.
  artifacts:
    when: always
    paths: [seqaudit-report/report.md, seqaudit-report/report.sarif]
    reports:
      junit: seqaudit-report/junit.xml
"""


def _format_variables(inputs: JobInputs, source: str | None) -> dict[str, str]:
    """Return the job's environment variables, with each value as a quoted YAML string."""
    if source and "/" not in source:
        raise InputError(
            f"--install must be ./PATH or a URL: pip would look up {quote_value(source)} on PyPI, which has no seqaudit"
        )
    values = asdict(inputs) | ({"source": source} if source else {})
    if unprintable := [value for value in values.values() if not value.isprintable()]:
        raise InputError(f"{quote_value(unprintable[0])} contains a control character")
    return {f"SEQAUDIT_{name.upper()}": json.dumps(value, ensure_ascii=False) for name, value in values.items()}


CI_JOBS: dict[str, tuple[Path, Callable[[JobInputs, str | None], str]]] = {
    "github": (Path(".github/workflows/seqaudit.yml"), render_github_job),
    "gitlab": (Path("seqaudit.gitlab-ci.yml"), render_gitlab_job),
}
