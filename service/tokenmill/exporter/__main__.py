"""The export's child process: reads a job from its input, and writes progress lines to its output."""

import gc
import logging
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from tokenmill.errors import TokenmillError
from tokenmill.exports.messages import ChildJob, Progress, failure_message
from tokenmill.kernels.library import library


def main() -> int:
    job = ChildJob.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_parent, args=[job], daemon=True).start()
    if job.background:
        os.nice(10)  # About a tenth of a busy core, so that it still ends on a saturated server.
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Spinning threads would waste that small share.
        with suppress(OSError):  # When memory runs out, this process should be the one to go.
            Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Otherwise torch's page faults take a fifth of the time.
    if job.background or not sys.stderr.isatty():
        disable_progress_bars()
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # What libraries print goes to stderr, so that it cannot corrupt the progress lines.

    def report(progress: Progress) -> None:
        print(progress.model_dump_json(), file=channel, flush=True)

    report(Progress(stage="Starting the exporter", fraction=0.0))
    try:
        _run(job, report)
    except Exception as error:
        report(Progress(stage="Failed", fraction=1.0, error=failure_message(error)))
        return 1
    return 0


def _run(job: ChildJob, report: Callable[[Progress], None]) -> None:
    gc.set_threshold(200_000, 50, 50)  # Tracing makes millions of long-lived objects, so collect rarely.
    threading.Thread(target=_compile_kernels, daemon=True).start()
    import torch
    import transformers

    from tokenmill.exporter.pipeline import export
    from tokenmill.exporter.verify.compare import compare
    from tokenmill.runtime.session import share_one_pool, use_threads

    # Verification decides whether the export is right, and the libraries' warnings would bury the progress.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    torch.set_num_threads(job.threads)
    if job.background:
        use_threads(job.threads, spin=False)
    else:
        share_one_pool(job.threads)
    (compare if job.check else export)(job, report)


def _compile_kernels() -> None:
    """While the trace keeps one core busy. A failure is met again, and reported, where they are needed."""
    with suppress(TokenmillError):
        library()


def _end_with_parent(job: ChildJob) -> None:
    os.read(0, 1)  # The parent holds this pipe open for as long as it lives.
    if not job.check:
        shutil.rmtree(job.folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main())
