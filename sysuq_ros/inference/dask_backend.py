"""Run inference jobs on a Dask cluster, and turn each way in which a cluster fails into a one-line InputError."""

import logging
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import cloudpickle

from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.inference.image_sequence import make_changed_file_error
from sysuq_ros.inference.jobs import InferenceJob, run_job
from sysuq_ros.inference.model import AnyModel, load_model
from sysuq_ros.inference.outputs import ModelOutputs
from sysuq_ros.inference.settings import DetectorSettings

CONNECT_TIMEOUT_S = 10.0
WORKER_TIMEOUT_S = 30.0  # long enough for Dask to restart a worker that has died


class _ModelReference(NamedTuple):
    """What a worker needs to load the client's model. The device is the client's, because the cache key names it."""

    settings: DetectorSettings
    sha256: str | None


def run_jobs_on_cluster(
    address: str, jobs: Sequence[InferenceJob], model: AnyModel | None
) -> Iterator[tuple[int, list[ModelOutputs]]]:
    """Submit `jobs` to the scheduler at `address`, and yield the index and the results of each as it finishes."""
    if not find_spec("distributed"):
        raise InputError("`scheduler=` needs Dask: install the extra, with pip install '.[cluster]'")
    distributed = import_module("distributed")
    # This raises our error for an unpicklable perturbation or model, which Dask would wrap.
    cloudpickle.dumps([model and model.resolved_settings, *(job.schedules for job in jobs)])
    with _suppress_dask_logs():
        try:
            client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler at {address} ({summarize_error(error)}): start one there") from None
        with client:
            try:
                yield from _iter_job_results(client, address, jobs, model)
            except InputError:
                raise
            except Exception as error:  # the exception type for a lost scheduler depends on the call in progress
                if not isinstance(error, CancelledError) and _is_connected(client):
                    raise
                raise InputError(
                    f"the Dask scheduler at {address} was lost: restart it, and the study resumes from the cache"
                ) from None


def _iter_job_results(
    client: Any, address: str, jobs: Sequence[InferenceJob], model: AnyModel | None
) -> Iterator[tuple[int, list[ModelOutputs]]]:
    distributed = import_module("distributed")
    reference = _ModelReference(model.resolved_settings, model.sha256) if model else None
    job_indices = {client.submit(_run_on_worker, job, reference, pure=False): index for index, job in enumerate(jobs)}
    for future in _iter_completed(client, address, job_indices):
        job_index = job_indices.pop(future)  # also lets the cluster release the result
        try:
            yield job_index, future.result()
        except distributed.KilledWorker:
            raise InputError(
                f"workers repeatedly die on {jobs[job_index].images.path}: give them more memory, with --memory-limit"
            ) from None


def _iter_completed(client: Any, address: str, futures: Collection[Any]) -> Iterator[Any]:
    """Yield `futures` as they complete.

    Dask would wait for workers indefinitely, so raise InputError after a WORKER_TIMEOUT_S interval without any.
    """
    distributed = import_module("distributed")
    pending = set(futures)
    had_workers = bool(client.nthreads())
    while pending:
        try:
            for future in distributed.as_completed(pending, loop=client.loop, timeout=WORKER_TIMEOUT_S):
                pending.remove(future)
                had_workers = True
                yield future
        except distributed.TimeoutError:
            has_workers = bool(client.nthreads())
            if not had_workers and not has_workers:
                raise InputError(
                    f"the Dask scheduler at {address} has no worker: start one, with dask worker {address}"
                ) from None
            had_workers = has_workers


def _is_connected(client: Any) -> bool:
    try:
        client.nthreads()
    except Exception:
        return False
    return True


def _run_on_worker(job: InferenceJob, reference: _ModelReference | None) -> list[ModelOutputs]:
    return run_job(job, _load_worker_model(*reference) if reference and job.runs_model else None)


@lru_cache(maxsize=1)
def _load_worker_model(settings: DetectorSettings, expected_sha256: str | None) -> AnyModel:
    model = load_model(settings)
    if model.sha256 != expected_sha256:
        raise make_changed_file_error(str(settings.model))
    return model


@contextmanager
def _suppress_dask_logs() -> Iterator[None]:
    """Silence the client, which logs a traceback for each exception that it also raises."""
    handlers = logging.getLogger("distributed").handlers

    def reject_record(_: logging.LogRecord) -> bool:
        return False

    for handler in handlers:
        handler.addFilter(reject_record)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(reject_record)
