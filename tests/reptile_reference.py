"""Reptile and first-order MAML in plain PyTorch, to hold the meta-loop against."""

import copy
from itertools import count

import torch
from toy_run import loop_of

from wcacl_fast.batching.order import BatchOrder
from wcacl_fast.batching.packing import Item, Wanted, pack
from wcacl_fast.model.parameters import treatments

OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "adamax": torch.optim.Adamax}


def meta_train(plan, drawn):
    """The fp32 weights after one meta-step per list of (task, queued batches) in `drawn`, with no dropout.

    In bf16 the gradients come from a rounded copy. Weight decay has to be 0 for `adamax`, where PyTorch
    does not decouple it.
    """
    train, meta, network = plan.settings.train, plan.settings.meta, plan.network()
    orders = [
        BatchOrder(plan.settings.seed, n, len(t.train), train.batch_size) for n, t in enumerate(plan.tasks)
    ]
    numbers = [count() for _ in plan.tasks]
    rates = {name: treatment.rate for name, treatment in treatments(network, train).items()}

    def backward(model, number, queued):
        task, head = plan.tasks[number], model.heads.index(plan.tasks[number].head.name)
        working = copy.deepcopy(model).to(torch.bfloat16 if train.precision == "bf16" else torch.float32)
        working.zero_grad()
        for _ in range(train.accumulation):
            rows = orders[number][queued.pop(0) if queued else next(numbers[number])]
            items = [Item(task.train, row, int(task.train.lengths[row]), head) for row in rows]
            (
                working(pack(items, wanted=Wanted(task.kind.per_token)))[0].mean() / train.accumulation
            ).backward()
        for master, rounded in zip(model.parameters(), working.parameters(), strict=True):
            master.grad = rounded.grad.float()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm or torch.inf)

    beta, inner_steps = meta.beta, meta.inner_steps
    for tasks in drawn:
        updates = []
        # Drawing a task draws its first batch, and all of a meta-step's tasks are drawn before any trains.
        for task, queued in [(task, [next(numbers[task]) for _ in range(n)]) for task, n in tasks]:
            model = copy.deepcopy(network)
            groups = [
                {
                    "params": [p],
                    "weight_decay": train.weight_decay * (p.ndim > 1),
                    "lr": train.lr * rates[name],
                }
                for name, p in model.named_parameters()
            ]
            options = {} if train.optimizer == "sgd" else {"eps": train.eps}
            optimizer = OPTIMIZERS[train.optimizer](groups, lr=train.lr, **options)
            for _ in range(min(int(inner_steps), meta.max_inner_steps)):
                backward(model, task, queued)
                optimizer.step()
            if meta.algorithm == "fomaml":
                backward(model, task, queued)
                updates.append([-rates[name] * p.grad for name, p in model.named_parameters()])
            else:
                updates.append(
                    [p - start for p, start in zip(model.parameters(), network.parameters(), strict=True)]
                )
        with torch.no_grad():
            for parameter, *deltas in zip(network.parameters(), *updates, strict=True):
                parameter += beta * sum(deltas) / (len(tasks) if meta.reduce == "mean" else 1)
        beta, inner_steps = beta * meta.decay, inner_steps * meta.inner_growth
    return {name: parameter.detach() for name, parameter in network.named_parameters()}


def run_meta_loop(plan, ranks=None):
    """The loop's own weights before and after, and the tasks that it drew in each meta-step."""
    loop, drawn = loop_of(plan, ranks), []
    start = {name: weights.clone() for name, weights in loop.backend.gather().items()}
    choose = loop._choose_tasks

    def recording():
        chosen = choose()
        drawn.append([(task, len(queued)) for task, queued in chosen])
        return chosen

    loop._choose_tasks = recording
    while loop.step < loop.steps:
        loop.advance()
    return start, loop.backend.gather(), drawn


def distance(first, second):
    return sum(float((first[name] - second[name]).double().square().sum()) for name in first) ** 0.5
