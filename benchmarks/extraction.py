"""Surrogate agreement for each query generator, with the time and peak memory of the extraction audit."""

import argparse
import resource
import time

from inputs import CHECKPOINT_NAMES, SHARED_DIRECTORY, load_inputs

import seqaudit
from seqaudit.cli.inputs import add_spec_flags, get_spec_fields
from seqaudit.operations.extract.spec import ExtractSpec
from seqaudit.operations.extract.view import format_summary

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=CHECKPOINT_NAMES, help="or the file of a model trained on beauty-large.txt"
    )
    parser.add_argument("--out", help="output directory for the last report")
    add_spec_flags(parser, ExtractSpec, "the attacker")
    args = parser.parse_args()
    for name in args.names:
        start, cpu_start = time.perf_counter(), time.process_time()
        model, data = (
            load_inputs(name) if name in CHECKPOINT_NAMES else (name, SHARED_DIRECTORY / "data" / "beauty-large.txt")
        )
        report = seqaudit.extract(model, data, out=args.out, **get_spec_fields(args, ExtractSpec))
        extraction = report.extraction
        print(
            f"{name}, {extraction.generator}, {extraction.loss}: {time.perf_counter() - start:.0f} s "
            f"({time.process_time() - cpu_start:.0f} of CPU), "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
        )
        for point in extraction.curve:
            print(f"  {point.queries:9,} queries  {point.agreement_at_1:.3f} / {point.agreement_at_10:.3f}")
        print(f"  constant list {extraction.one_list_agreement_at_10:.3f}; shuffled: {extraction.order_sensitivity}")
        print(*(f"  {line}" for line in format_summary(report)), sep="\n", flush=True)
