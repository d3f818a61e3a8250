"""Run fine-tunes in this process, or several at once with a process for each."""

import sys
from multiprocessing.connection import wait
from typing import Any

import torch
from torch import multiprocessing

from sfda_lightning.comparison.job import FineTuneJob, run_fine_tune
from sfda_lightning.extraction.failure import ModelFailure


def run_unfinished_jobs(
    jobs: list[FineTuneJob], process_count: int, progress: bool
) -> list[ModelFailure]:
    """Run up to ``process_count`` jobs at once, and return the failures."""
    pending = [job for job in jobs if not job.is_finished]
    if progress:
        print(f"Fine-tunes: {len(pending)} to run, {len(jobs)} in all.", file=sys.stderr)
    if process_count > 1 and len(pending) > 1:
        failures = _run_jobs_in_processes(pending, process_count, progress)
    else:
        show_progress_bar = progress and sys.stderr.isatty()
        failures = [_run_job(job, 0, progress, show_progress_bar) for job in pending]
    return list(dict.fromkeys(filter(None, failures)))  # seeds may fail alike


def _run_job(
    job: FineTuneJob, device_index: int, progress: bool, show_progress_bar: bool = False
) -> ModelFailure | None:
    if progress:
        print(f"\nFine-tuning {job.name}", file=sys.stderr)
    try:
        run_fine_tune(job, device_index, show_progress_bar)
    except Exception as error:
        return ModelFailure.from_error(job.entry.model, error)
    return None


def _run_jobs_in_processes(
    pending: list[FineTuneJob], process_count: int, progress: bool
) -> list[ModelFailure | None]:
    """A process runs one job, so that its death, as by the OOM killer, fails only that job."""
    thread_count = max(1, torch.get_num_threads() // process_count)
    results = multiprocessing.get_context("spawn").SimpleQueue()
    free_device_indices = list(range(process_count))
    running: dict[Any, tuple[Any, FineTuneJob, int]] = {}  # by the process's sentinel
    failures: list[ModelFailure | None] = []
    try:
        while pending or running:
            if pending and free_device_indices:
                job, device_index = pending.pop(0), free_device_indices.pop(0)
                arguments = results, thread_count, job, device_index, progress
                context = multiprocessing.spawn(_run_job_in_process, arguments, join=False)
                running[context.processes[0].sentinel] = context, job, device_index
                continue
            context, job, device_index = running.pop(wait(list(running))[0])
            free_device_indices.append(device_index)
            try:
                context.join()
            except multiprocessing.ProcessExitedException as error:
                failures.append(ModelFailure.from_error(job.entry.model, error))
            while not results.empty():
                failures.append(results.get())
    finally:
        for context, *_ in running.values():
            context.processes[0].terminate()
    return failures


def _run_job_in_process(rank: int, results: Any, thread_count: int, *arguments: Any) -> None:
    torch.set_num_threads(thread_count)
    results.put(_run_job(*arguments))
