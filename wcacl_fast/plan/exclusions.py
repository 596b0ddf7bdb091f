"""What excludes what: the settings that a plan cannot have together, or on this machine."""

import logging
from importlib.util import find_spec

from wcacl_fast.errors import InputError
from wcacl_fast.kinds.tagging import Tagging
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.parameters import lowest_parameters, require_layers
from wcacl_fast.model.precision import INTEGER_PRODUCTS, require_packed
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.tasks.cross_validation import trains_every_task
from wcacl_fast.training.backends.graphs import obstacle_to_graphs

log = logging.getLogger(__name__)


def require_consistent(plan: Plan) -> None:
    """These hold on any machine, so an experiment for GPUs can be checked on a login node."""
    model, train, meta = plan.settings.model, plan.settings.train, plan.settings.meta
    encoder = plan.base.encoder
    if meta and meta.algorithm == "maml" and train.precision != "fp32":
        raise InputError(
            f'train.precision is "{train.precision}", which would round away the small differences that '
            'meta.algorithm = "maml" measures. Set it to "fp32".'
        )
    if meta and meta.algorithm == "maml" and train.backward == "sampled":
        raise InputError(
            'train.backward is "sampled", whose noise would drown the small differences that '
            'meta.algorithm = "maml" measures. Remove it.'
        )
    if meta and train.share_rows:
        raise InputError(
            "train.share_rows does not go with [meta], which adapts to one task at a time. Remove it."
        )
    if model.adapter and not encoder.packed:
        raise InputError(
            "model.adapter needs an encoder that runs without padding, and this "
            f"{encoder.config.model_type} model does not. Remove the key, or choose another encoder."
        )
    if train.share_rows and (model.adapter or plan.base.has_adapters):
        raise InputError(
            "train.share_rows sends a row through the encoder once for several tasks, but with adapters "
            "each task has an encoder of its own. Remove one of the two."
        )
    if train.ngrams and not train.fit_heads:
        raise InputError("train.ngrams are weighed against solved heads. Set train.fit_heads = true too.")
    if meta and train.folds:
        raise InputError(
            "train.folds does not go with [meta], which learns a start to adapt from. Remove it."
        )
    if train.self_teach and (train.teacher or not train.fit_heads):
        raise InputError("train.self_teach needs train.fit_heads, and no teacher. Remove it.")
    if train.teacher and train.folds:
        raise InputError(
            "train.folds does not go with a teacher, whose answers give away every fold. Remove it."
        )
    if plan.teacher:
        plan.teacher.require_knowing(plan.tasks)
    if not trains_every_task(plan.folds):
        raise InputError(
            "train.folds: one fold would leave a task no rows to train on. Add rows, or set it to 0."
        )
    solved = {task.head for task in heads_to_solve(plan.tasks, plan.base) if train.fit_heads}
    for task in plan.tasks:
        if task.config.descriptions and not (task.head in solved or plan.base.has_trained(task.head)):
            raise InputError(
                f"task {task.name!r}: `descriptions` guide a head that is solved first, and this one is not. "
                "Remove them, or set train.fit_heads = true for a task with at most 300 labels."
            )
        if isinstance(task.kind, Tagging):
            task.kind.require_scheme_of(task.train)
    # Each of these refuses an encoder that it cannot serve.
    require_layers(encoder, train)
    lowest_parameters(encoder, model.frozen_layers)
    if train.precision in INTEGER_PRODUCTS:
        require_packed(encoder, "train.precision", train.precision)
    if train.backward == "sampled":
        require_packed(encoder, "train.backward", train.backward)
    if model.adapter:
        ADAPTER_TYPES[model.adapter].design_for(model, encoder.config.hidden_size)


def require_runnable_here(plan: Plan) -> None:
    train, on_gpu, precision = plan.settings.train, plan.machine.on_gpu, plan.settings.train.precision
    if train.cuda_graphs and (lacking := obstacle_to_graphs(train, on_gpu, plan.base.encoder.packed)):
        raise InputError(f"train.cuda_graphs needs {lacking}. Remove the key.")
    if train.cuda_graphs and plan.deepspeed and plan.deepspeed.is_layered:
        raise InputError(
            "train.cuda_graphs needs ZeRO's stage 0, 1 or 2, without offload, sums in fp32 or an optimiser "
            "of torch.optim. Remove the key."
        )
    if train.tensorboard and not find_spec("tensorboard"):
        raise InputError("train.tensorboard needs TensorBoard. Run `pip install tensorboard`.")
    if precision == "fp16" and not on_gpu:
        raise InputError('train.precision is "fp16", which needs a GPU. Set it to "auto".')
    if plan.machine.emulates(precision):
        log.warning('This hardware only emulates %s: train.precision = "auto" would be faster.', precision)


def require_fit_for_several_runs(plan: Plan) -> None:
    if plan.settings.train.folds:
        raise InputError("train.folds is only for `wcacl train`. Set it to 0.")
    if plan.settings.train.self_teach:
        raise InputError("train.self_teach is only for `wcacl train`. Remove it.")
    if unscored := [task.name for task in plan.tasks if not task.has_score]:
        raise InputError(
            f"task {unscored[0]!r} has too few rows to score. Add other texts, or give it a `dev`."
        )
    if plan.settings.train.is_timed:
        raise InputError("train.minutes is only for `wcacl train`. Remove it. `compare` has --seconds.")
