"""Tokenisers that need no download, and small tasks made with them."""

import csv
import json
import string

from transformers import BertTokenizer, RobertaTokenizer

from wcacl_fast.config import TaskConfig
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.tasks import load_for_evaluation, load_tasks


def letter_tokenizer(**options):
    """BERT's, with a token for each letter, digit and punctuation mark."""
    letters = string.ascii_lowercase + string.digits
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
    names += [f"##{letter}" for letter in letters]
    return BertTokenizer(vocab={name: number for number, name in enumerate(names)}, **options)


def byte_tokenizer():
    """RoBERTa's, which has two separators between a pair and no token types."""
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_letters, *string.digits]
    return RobertaTokenizer(vocab={name: number for number, name in enumerate(names)}, merges=[])


LETTERS = letter_tokenizer()


def load_task(config, tokenizer, max_length, known_heads, in_memory=None):
    """Reads an experiment's only task. `in_memory` holds rows by the name of their split."""
    config = config.replace(max_length=max_length)
    return load_tasks([config], tokenizer, known_heads, {config.name: in_memory or {}})[0]


def load(folder, train, dev=None, suffix=".csv", max_length=32, heads=None, tokenizer=LETTERS, **settings):
    """The task whose files hold these texts."""
    for split, content in (("train", train), ("dev", dev), ("test", settings.pop("test", None))):
        if content is not None:
            path = folder / f"{split}{suffix}"
            path.write_text(content, encoding="utf-8", newline="")
            settings[split] = str(path)
    return load_task(TaskConfig(name="toy", **settings), tokenizer, max_length, heads or {})


def to_evaluate(config, tokenizer, max_length, head, *arguments, **named):
    return load_for_evaluation(
        TaskSpec.of(config.replace(max_length=max_length), head), tokenizer, *arguments, **named
    )


def to_answer(config, tokenizer, max_length, head, data):
    return TaskSpec.of(config.replace(max_length=max_length), head).stream(
        unlabelled_source(config, data), tokenizer
    )


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def table(labels):
    return "text,label\n" + "".join(f"{number},{label}\n" for number, label in enumerate(labels))


def sequences(examples):
    return [
        examples.tokens[a:b].tolist() for a, b in zip(examples.offsets, examples.offsets[1:], strict=False)
    ]


def texts(examples):
    return [LETTERS.decode(tokens, skip_special_tokens=True) for tokens in sequences(examples)]


def squad(*paragraphs, version="1.1"):
    """Each paragraph is a context, then its questions."""
    data = [{"paragraphs": [{"context": context, "qas": qas} for context, *qas in paragraphs]}]
    return json.dumps({"version": version, "data": data})


def question(text, *answers, **fields):
    located = [{"text": answer, "answer_start": start} for answer, start in answers]
    return {"id": text, "question": text, "answers": located, **fields}
