"""One table for each launcher, engine or trainer. To add one, write its file and list it here."""

from rankscope_flight_recorder.readers.logs.dialects import (
    deepspeed,
    mpich,
    open_mpi,
    platforms,
    ray,
    sglang,
    shell,
    slurm,
    torchrun,
    trainers,
    vllm,
)

# Of two prefixes that match, the earlier counts: vLLM's are special cases of Ray's.
DIALECTS = (
    torchrun.DIALECT,
    deepspeed.DIALECT,
    open_mpi.DIALECT,
    mpich.DIALECT,
    slurm.DIALECT,
    vllm.DIALECT,
    sglang.DIALECT,
    ray.DIALECT,
    trainers.DIALECT,
    shell.DIALECT,
    platforms.DIALECT,
)
