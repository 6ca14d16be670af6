"""Describes a conversion that is ready to run, and runs it. Only running it loads torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from rapidmoe.convert.workspace import ProgressCallback
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.weights.source import Source


@dataclass(frozen=True, kw_only=True)
class ConversionJob:
    """Holds a conversion's inputs. It can be pickled with the source's headers, so no process reads those again."""

    source: Source
    out: Path
    recipe: RecipeName
    stages: int | None = None  # None stands for all of the recipe's, and leaves a finished bundle as it is.
    narrow_matrices: bool = True
    calibration: Path | None  # None stands for the built-in calibration text.
    gpu: str | None  # It is a name such as "cuda:0", or None to convert on the CPU.
    cores: int
    hub_id: str | None  # It is the source's name on Hugging Face, or None for a local source.
    hub_id_at_commit: str | None  # It is the same name, with the downloaded commit as its revision.


def prepare_torch(cores: int) -> None:
    """Sets the variables that torch reads when it is imported, for a conversion, a calibration or an evaluation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors get huge pages.
    # Without these limits, oneDNN's cache and torch's in front of it keep code for every expert's number of rows.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "8")
    # By default torch's idle threads spin for milliseconds, on the cores that the C++ kernels need next.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML numbers the GPUs in this order.
    os.environ.setdefault("OMP_NUM_THREADS", str(cores))  # torch knows nothing of a CPU quota.


def run_job(job: ConversionJob, report: ProgressCallback) -> None:
    """Runs the conversion in this process."""
    model = SourceModel(job.source)
    prepare_torch(job.cores)
    from rapidmoe.convert.pipeline import convert
    from rapidmoe.convert.torch_device import choose_torch_device
    from rapidmoe.kernels.cuda.gpu import explaining_memory

    device = choose_torch_device(job.gpu)
    with explaining_memory("Free some of it, or give --gpus 0; either resumes."):
        convert(
            model,
            hub_id=job.hub_id,
            out=job.out,
            recipe=job.recipe,
            calibration=job.calibration,
            stages=job.stages,
            narrow_matrices=job.narrow_matrices,
            report=report,
            torch_device=device,
            hub_id_at_commit=job.hub_id_at_commit,
        )
