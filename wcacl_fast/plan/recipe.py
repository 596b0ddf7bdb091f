"""`recipe = "auto"`: a rule for each key that follows from the encoder, the data or the machine."""

from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.data.presets import preset_of
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.kinds import Kind
from wcacl_fast.kinds.settings import labels_one_text, labels_pairs
from wcacl_fast.kinds.tagging import Tagging
from wcacl_fast.plan import card, effort, encoders, minutes
from wcacl_fast.plan.choice import Choice
from wcacl_fast.plan.copies import with_copied_heads
from wcacl_fast.plan.reading import heads_to_solve, suits_ngrams
from wcacl_fast.plan.rules import BaseFacts, DataFacts, Facts, Stage, is_open, with_values_of
from wcacl_fast.plan.unlabelled import may_teach_themselves
from wcacl_fast.sampling.registry import implied_strategy
from wcacl_fast.tasks import head_name, resolved
from wcacl_fast.tasks.cross_validation import can_be_folded, cross_validated, trains_every_task
from wcacl_fast.tasks.prefixes import expected_prefix
from wcacl_fast.tasks.sharing import shared_rows
from wcacl_fast.terms import ALIGNED, COMPARING_HEADS

LOADING, READING, HEADS, TRAINING = Stage[Facts](), Stage[BaseFacts](), Stage[DataFacts](), Stage[DataFacts]()

_LENGTH_ON_A_CPU = 256
_MOST_WINDOWS = 256
_RATE, _RATE_AT_WIDTH, _HIGHEST_RATE = 2e-4, 384, 5e-4
_HEAD_FACTOR, _GENTLER = 10.0, 4
_EMBEDDINGS_RATE = 0.85**6  # over the top layer's, whatever the depth
_SOUND_IN_INT8 = "bert", "mpnet", "roberta"  # all others but ModernBERT are unmeasured
_FEW_TO_SELF_TEACH = 100  # rows of a class


def with_choices_of(begun: Experiment, settings: Experiment) -> Experiment:
    """A run that is resumed keeps its recipe and what that chose, on any machine and in any release."""
    settings = with_values_of(begun, ["train.recipe", *["train.steps"] * settings.train.is_timed], settings)
    keys = [key for stage in (LOADING, READING, HEADS, TRAINING) for key in stage.rules]
    # With `model.max_length` filled in, passages would lose their own default.
    return with_values_of(begun, [*keys, "task.max_length"] * (settings.train.recipe == "auto"), settings)


@LOADING.rule("model.encoder")
def encoder(facts: Facts) -> Choice:
    if facts.settings.train.teacher:
        return Choice(encoders.candidates(facts).small, "a student should be small")
    return encoders.best(facts)


@LOADING.rule("model.layers")
def layers(facts: Facts) -> Choice | None:
    is_timed = _chose_a_language_model_for_a_cpu(facts) and effort.flops_in_the_minutes(facts)
    return minutes.depth(facts) if is_timed else None


@LOADING.rule("model.pooling")
def pooling(facts: Facts) -> Choice:
    if facts.probes and facts.settings.model.encoder == encoders.candidates(facts).general:
        return Choice("mean", "as in its probe")
    if _chose_a_language_model_for_a_cpu(facts):
        return Choice("mean", "its first token was not trained to stand for a text")
    return Choice("auto", "as the encoder was trained")


@LOADING.rule("task.standardise")
def standardise(facts: Facts, task: TaskConfig) -> Choice | None:
    is_raw = task.preset and not task.head and resolved(task).kind == "regression"
    return Choice(True, "large losses would drown others") if is_raw else None


@LOADING.rule("task.class_weights")
def class_weights(facts: Facts, task: TaskConfig) -> Choice | None:
    """Weights on a borrowed head would move its owner's answers too."""
    preset = preset_of(task)
    metrics = list(task.metric or (preset.metrics if preset else ()))
    if task.head:
        return None
    if metrics == ["matthews"]:
        return Choice("balanced", "the commonest class alone would score 0")
    kind = resolved(task).kind
    if kind == "multilabel" or (kind == "classification" and (not metrics or "macro_f1" in metrics)):
        return Choice("softened", "so that rare classes are found") if facts.to_ship else None
    return None


@READING.rule("task.windows")
def windows(facts: BaseFacts, task: TaskConfig) -> Choice | None:
    """A `max_length` that the user set is where to cut, and `first` asks for a model of `transformers`."""
    model = facts.settings.model
    if task.max_length or model.max_length or model.pooling == "first" or not labels_one_text(resolved(task)):
        return None
    return Choice(_MOST_WINDOWS, "so that all of a long text is read")


@READING.rule("model.max_length")
def max_length(facts: BaseFacts) -> Choice | None:
    """Only long texts pay for a high limit, since nothing is padded. A low one cuts no text in windows."""
    base, tasks = facts.base, list(map(resolved, facts.settings.tasks))
    if any(task.kind == "qa" for task in tasks):
        return None
    usual = min(
        Kind.default_max_length if facts.machine.on_gpu else _LENGTH_ON_A_CPU, base.encoder.max_length
    )
    trained = next(
        (task.config.max_length for task in base.earlier if task.config.windows), base.trained_length
    )
    if (
        trained
        and trained < usual
        and all((task.windows or 1) > 1 or task.kind == "tagging" for task in tasks)
    ):
        return Choice(trained, "the encoder was trained on no longer texts")
    return None if facts.machine.on_gpu else Choice(usual, "longer texts are slow on a CPU")


@READING.rule("task.prefix")
def prefix(facts: BaseFacts, task: TaskConfig) -> Choice | None:
    base = facts.base
    earlier = [record.config for record in base.earlier]
    found = expected_prefix(task, facts.settings.tasks, earlier, base.known_heads, base.prefix)
    return None if found is None else Choice(found, "the model was trained with it")


@READING.rule("model.frozen")
def frozen(facts: BaseFacts) -> Choice | None:
    """A task that names an earlier one's `head` asks for that to be trained."""
    settings, base = facts.settings, facts.base
    inherited = [] if settings.experts else base.inherited_by(settings)  # a blend answers none of them
    if_frozen, copied = with_copied_heads(settings.replace(model=settings.model.replace(frozen=True)), base)
    used = (task.head or head_name(task, copied.known_heads) for task in if_frozen.tasks)
    if not inherited or {head_name(task.config, base.known_heads) for task in inherited}.intersection(used):
        return None
    names = ", ".join(task.config.name for task in inherited)
    return Choice(True, f"so that the earlier tasks answer as before: {names}")


@READING.rule("train.replay")
def replay(facts: BaseFacts) -> Choice | None:
    """Experts and transfers specialise a model, and hand on none of its tasks."""
    is_an_update = facts.base.earlier and not (facts.settings.experts or facts.settings.transfer)
    return Choice(True, "so that the model keeps what it knew") if is_an_update else None


@READING.rule("train.restart")
def restart(facts: BaseFacts) -> Choice | None:
    base, replays = facts.base, facts.settings.train.replay
    if base.origin and replays and effort.is_left_to_the_recipe(facts) and not base.has_adapters:
        return Choice(True, "the earlier run trained on every row, and all of them train again")
    return None


@READING.rule("model.adapter")
def adapter(facts: BaseFacts) -> Choice | None:
    """Adapters do not go with rows that the user has asked to share."""
    settings = facts.settings
    is_needed = settings.model.frozen and facts.base.encoder.packed and not settings.train.share_rows
    return Choice("lora", "on a frozen encoder, a head alone learns less") if is_needed else None


@HEADS.rule("task.head_type")
def head_type(facts: DataFacts, config: TaskConfig) -> Choice | None:
    """An aligned head takes a linear one's examples, so it can be chosen once they are counted."""
    base, task = facts.base, next(task for task in facts.tasks if task.name == config.name)
    is_suited = (
        config in facts.settings.task  # [glue] has no key for a single task's head
        and not facts.settings.experts  # whose heads have to be alike
        and labels_pairs(task.config)
        and task.train.n_rows < effort.ROWS_TO_TEACH_A_TASK
        and sum(other.head.name == task.head.name for other in facts.tasks) == 1
        and not base.has_trained(task.head)
        and base.embeds_sentences
        and Sequencer.of(base.tokenizer).can_part_pairs
    )
    reason = "the encoder was trained to compare texts, and there are few rows to teach it more"
    return Choice(ALIGNED, reason) if is_suited else None


@HEADS.rule("task.scheme")
def scheme(facts: DataFacts, config: TaskConfig) -> Choice | None:
    task = next(task for task in facts.tasks if task.name == config.name)
    followed = task.kind.scheme_followed_by(task.train) if isinstance(task.kind, Tagging) else None
    return Choice(followed, "the training tags keep to it, and so will the answers") if followed else None


@TRAINING.rule("train.share_rows")
def share_rows(facts: DataFacts) -> Choice | None:
    has_adapters = facts.settings.model.adapter or facts.base.has_adapters
    if facts.settings.meta or has_adapters or not shared_rows(facts.tasks):
        return None
    return Choice(True, "several tasks label the same rows")


@TRAINING.rule("train.fit_heads")
def fit_heads(facts: DataFacts) -> Choice | None:
    """No steps ask for the model as it is, and [meta] learns a start for heads that have yet to adapt."""
    tasks, settings = heads_to_solve(facts.tasks, facts.base), facts.settings
    if effort.affords_tags_in_full(facts) and not (settings.train.ngrams or settings.train.self_teach):
        return Choice(False, "tags are learnt better by all layers, under a random head")
    if settings.train.steps == 0 or settings.meta:
        tasks = [task for task in tasks if task.config.head_type in COMPARING_HEADS]
    return Choice(True, "so that training starts at the frozen encoder's score") if tasks else None


@TRAINING.rule("train.ngrams")
def ngrams(facts: DataFacts) -> Choice | None:
    """`first`, if the user set it, asks for a model of `transformers`."""
    settings = facts.settings
    is_stock = settings.model.pooling == "first" and "model.pooling" not in facts.reasons
    tasks = filter(suits_ngrams, heads_to_solve(facts.tasks, facts.base))
    if is_stock or not (facts.to_ship and settings.train.fit_heads and any(tasks)):
        return None
    return Choice(True, "some labels are told by their words")


@TRAINING.rule("model.frozen_layers")
def frozen_layers(facts: DataFacts) -> Choice | None:
    if effort.affords_tags_in_full(facts):
        return None
    if not (small := effort.for_few_rows(facts)) or not small.frozen_layers:
        return minutes.frozen_layers(facts) if "model.encoder" in facts.reasons else None
    return Choice(small.frozen_layers, "few rows have little to teach them, and steps are faster")


@TRAINING.rule("train.batch_size")
def batch_size(facts: DataFacts) -> Choice | None:
    """One key that is set stands for the whole batch. [meta] counts steps, whatever their size."""
    if facts.settings.meta or not (facts.machine.on_gpu and is_open(facts.settings, "train.accumulation")):
        return None
    (rows, _), reason = card.batch(facts.machine, effort.workload(facts))
    return Choice(rows, reason)


@TRAINING.rule("train.accumulation")
def accumulation(facts: DataFacts) -> Choice | None:
    if "train.batch_size" not in facts.reasons:
        return None
    (_, batches), reason = card.batch(facts.machine, effort.workload(facts))
    return Choice(batches, reason)


@TRAINING.rule("train.optimizer")
def optimizer(facts: DataFacts) -> Choice | None:
    reason = "it learns faster than Adamax in a short run"
    return None if facts.ds_config_has_optimizer or _is_maml(facts) else Choice("adamw", reason)


@TRAINING.rule("train.lr")
def rate(facts: DataFacts) -> Choice | None:
    if _is_maml(facts):
        return None
    width = facts.base.encoder.config.hidden_size
    factor, for_the_rows = card.rate_factor(facts.machine, effort.rows_a_step(facts))
    value = min(_RATE * (_RATE_AT_WIDTH / width) ** 1.5 * factor, _HIGHEST_RATE)
    reason = f"for AdamW and a width of {width}{for_the_rows}"
    if _mostly_compares_texts(facts):
        value /= _GENTLER
        reason += ", and low enough to keep what the encoder knows of comparing texts"
    if _mostly_tags(facts):
        value *= 2
        reason += ", and doubled, since each word is an example"
    if facts.settings.meta:
        value /= 2
        reason += ", and halved, since under [meta] it neither rises nor falls"
    return Choice(float(f"{value:.1g}"), reason)


@TRAINING.rule("train.layer_decay")
def layer_decay(facts: DataFacts) -> Choice | None:
    if facts.base.encoder.layer_list() is None or _is_maml(facts):
        return None
    depth = facts.base.encoder.config.num_hidden_layers
    return Choice(
        round(_EMBEDDINGS_RATE ** (1 / depth), 2), f"the lowest of {depth} layers need to change least"
    )


@TRAINING.rule("train.head_lr_factor")
def head_rate(facts: DataFacts) -> Choice | None:
    """Where the encoder's rate was lowered to compare texts, the heads keep theirs."""
    if _is_maml(facts):
        return None
    was_lowered = "train.lr" in facts.reasons and _mostly_compares_texts(facts)
    return Choice(_HEAD_FACTOR * (_GENTLER if was_lowered else 1), "new heads have most to learn")


@TRAINING.rule("sampler.strategy")
def strategy(facts: DataFacts) -> Choice | None:
    """Under [meta], `meta.distribution` draws the tasks."""
    if facts.settings.meta:
        return None
    if (implied := implied_strategy(facts.settings.sampler.model_fields_set)) != "robust":
        return Choice(implied, "the keys that are set in [sampler] are its own")
    return Choice("robust", "it needs no scoring pass, and starves no task")


@TRAINING.rule("train.precision")
def precision(facts: DataFacts) -> Choice | None:
    encoder, integers = facts.base.encoder, facts.machine.faster_integers
    family = encoder.config.model_type
    # ModernBERT loses most of a point in int8, which is worth it beside floats, but not beside int16.
    if not (family in _SOUND_IN_INT8 or (family == "modernbert" and "int16" not in integers)):
        integers = tuple(name for name in integers if name != "int8")
    if encoder.packed and integers:
        return Choice(integers[0], f"on this CPU it measures faster than {facts.machine.best_precision}")
    return card.precision(facts.machine) if facts.machine.on_gpu else None


@TRAINING.rule("train.backward")
def backward(facts: DataFacts) -> Choice | None:
    reason = "time limits the steps, and more of them make up for their noise"
    return Choice("sampled", reason) if effort.suits_sampling(facts) else None


@TRAINING.rule("train.steps")
def steps(facts: DataFacts) -> Choice | None:
    has_a_length = not all(is_open(facts.settings, key) for key in ("train.epochs", "train.minutes"))
    if facts.settings.meta or has_a_length:
        return None
    if small := effort.for_few_rows(facts):
        return small.steps
    unlabelled = sum(len(task.unlabelled.rows) for task in facts.tasks if task.unlabelled)
    workload = effort.workload(facts)._replace(unlabelled=unlabelled if facts.settings.train.teacher else 0)
    if "train.backward" in facts.reasons:
        workload = workload._replace(flops_per_token=effort.OF_AN_EXACT_STEP * workload.flops_per_token)
    return card.steps(facts.machine, workload, effort.rows_a_step(facts))


@TRAINING.rule("train.folds")
def folds(facts: DataFacts) -> Choice | None:
    """`eval_every` asks for dev rows, and `max_rows` leaves rows to spare."""
    small, tasks = effort.for_few_rows(facts), facts.tasks
    if not (small and small.affords_folds and any(map(can_be_folded, tasks))):
        return None
    if facts.settings.train.eval_every or any(task.config.max_rows for task in tasks):
        return None
    if not trains_every_task(cross_validated(tasks, effort.FOLDS)[1]):
        return None
    return Choice(effort.FOLDS, "so that every row is scored, and every row trains")


@TRAINING.rule("train.self_teach")
def self_teach(facts: DataFacts) -> Choice | None:
    train = facts.settings.train
    is_solved = facts.to_ship and train.steps == 0 and train.fit_heads and not train.teacher
    tasks = may_teach_themselves(facts.tasks, facts.base) if is_solved else []
    if not any(task.train.n_rows < _FEW_TO_SELF_TEACH * task.head.width for task in tasks):
        return None
    return Choice(True, "a class has few labels, and unlabelled rows show where it lies")


@TRAINING.rule("train.calibrate")
def calibrate(facts: DataFacts) -> Choice | None:
    return None if facts.settings.experts else Choice(True, "so that probabilities can be trusted")


@TRAINING.rule("train.eval_every")
def eval_every(facts: DataFacts) -> Choice | None:
    reason = "the last step is kept, so the dev rows choose nothing"
    return None if facts.settings.train.keep_best or facts.settings.experts else Choice(0, reason)


@TRAINING.rule("train.eval_rows")
def eval_rows(facts: DataFacts) -> Choice | None:
    return minutes.rows_to_score(facts)


def _chose_a_language_model_for_a_cpu(facts: Facts) -> bool:
    is_general = facts.settings.model.encoder == encoders.candidates(facts).general
    return is_general and "model.encoder" in facts.reasons and not facts.machine.on_gpu


def _is_maml(facts: DataFacts) -> bool:
    """It steps along raw gradients, so rates that were found for AdamW say nothing about it."""
    return bool(facts.settings.meta and facts.settings.meta.algorithm == "maml")


def _mostly_compares_texts(facts: DataFacts) -> bool:
    compared = sum(len(task.train) for task in facts.tasks if task.config.head_type in COMPARING_HEADS)
    return 2 * compared >= sum(len(task.train) for task in facts.tasks)


def _mostly_tags(facts: DataFacts) -> bool:
    tagged = sum(len(task.train) for task in facts.tasks if isinstance(task.kind, Tagging))
    return 2 * tagged >= sum(len(task.train) for task in facts.tasks)
