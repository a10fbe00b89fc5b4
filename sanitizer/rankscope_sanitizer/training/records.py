"""What the `training` source writes. A norm, a rate or a count is -1 where it is not known.

Gradients are those that the step's last backward pass left: not yet clipped, and without a
GradScaler's scale. Of a sharded tensor, a rank knows its own part.
"""

import enum
from typing import NamedTuple

STEPS = "training_steps"
STEP_COLUMNS = (
    "step:i4,flags:u4,time:tick,loss:f8,rate:f8,gradient:f4,local_gradient:f4,weight:f4,update:f4,"
    "scale:f4,batch_rms:f4,batch_size:u4,batch:u4,generators:u4,local_hash:u4,gradient_hash:u4,"
    "before:u4,after:u4,settings:u4,options:string,states:i4,state_steps:i4,schedule_steps:i4,"
    "passes:u2,idle:u2,group:i4,forward:stack,backward:stack,optimizer:stack,"
    "built:stack,loader:stack,eval:stack"
)


class StepRow(NamedTuple):
    step: int
    flags: int
    time: int
    loss: float
    """The sum over the step's backward passes."""
    rate: float
    """The learning rate of the first parameter group."""
    gradient: float
    local_gradient: float
    """Of what the rank gave to reductions, from the backward pass on."""
    weight: float
    update: float
    scale: float
    batch_rms: float
    batch_size: int
    """In elements."""
    batch: int
    generators: int
    """Their hash, as the first forward pass began."""
    local_hash: int
    gradient_hash: int
    before: int
    after: int
    """Both are hashes of the weights."""
    settings: int
    options: int
    states: int
    """The parameters for which the optimizers had state before they stepped."""
    state_steps: int
    schedule_steps: int
    """How many steps the optimizer's state and the scheduler had counted by then."""
    passes: int
    idle: int
    """The trained dropout and normalisation layers that were in evaluation mode."""
    group: int
    """The lowest rank of the data-parallel group, if DDP or FSDP declares one."""
    forward: int
    backward: int
    optimizer: int
    built: int
    """Where the optimizer was made."""
    loader: int
    eval: int
    """The last call of a module's `eval`."""


class StepFlag(enum.IntEnum):
    """Bits. An IntFlag would be slow to combine in each step."""

    HAS_LOSS = 1
    EVALUATION_MODE = 2
    DREW = 4
    """A generator moved between the start of the forward pass and the backward pass."""
    EXCHANGED = 8
    """In that time the rank combined values with other ranks, as tensor parallelism does."""
    BATCH_IS_ACTIVATION = 16
    """The model's input needs a gradient, as that of a later pipeline stage does."""
    IDLE_DROPOUT = 32
    FOREIGN_OPTIMIZER = 64
    """It is not one of torch's, and may make up for rounding."""


PARAMETERS = "training_parameters"
PARAMETER_COLUMNS = "slot:u4,name:string,dtype:string,is_loose:u4,elements:i8"

VALUES = "training_values"
VALUE_COLUMNS = (
    "step:i4,slot:u2,flags:u2,gradient:f4,weight:f4,update:f4,moved:f4,rate:f4,"
    "gradient_hash:u4,before:u4,after:u4"
)
"""A row for each step and each parameter that needs a gradient. `update` and `moved`, the share of
elements that had a gradient and changed, come from a sample."""


class ValueFlag(enum.IntFlag):
    HELD = 1
    """By an optimizer that has stepped, now or earlier."""
    STEPPED = 2
    GOT_GRADIENT = 4
    CLEARED_EARLY = 8
    """It got a gradient, which was gone when its optimizer stepped."""
    CARRIED = 16
    """No backward pass since its optimizer's previous step found its gradient cleared."""


EVALUATIONS = "training_evaluations"
EVALUATION_COLUMNS = "step:i4,stack:stack,model:string,batch:u4,flags:u4"
"""The first call of a trained model without gradients, in each step that has one."""


class EvaluationFlag(enum.IntFlag):
    TRAINING_MODE = 1
    DROPOUT_LAYERS = 2
    BATCH_STATISTICS = 4
    """These two say which layers were in training mode."""
    DROPPED_OUT = 8


EPOCHS = "training_epochs"
EPOCH_COLUMNS = "step:i4,last_step:i4,stack:stack,order:u4,indices:u4"
"""A pass of a DataLoader whose sampler shuffles. `order` is a hash of its first `indices`."""
