"""Near copies are found, and texts that only share a template, a signature or common words are not."""

import random
from collections import Counter
from string import ascii_lowercase

import numpy as np
import pytest

from wcacl_fast.data.copies import NearCopies
from wcacl_fast.data.sketches import sketched

WORDS = ["".join(random.Random(seed).choices(ascii_lowercase, k=4 + seed % 4)) for seed in range(400)]
SIGNATURE = (
    "Kind regards, the customer care team of Example Limited, 1 High Street. Please do not print this."
)


def sentences(count, words, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def families(texts):
    keys, sketches = sketched(texts)
    copies = NearCopies.among([sketches])
    family = dict(zip(copies.keys.tolist(), copies.families.tolist(), strict=True))
    return [family.get(key, key) for key in keys.tolist()]


def typo(text, rng):
    at = rng.choice([at for at in range(len(text) - 1) if text[at : at + 2].isalpha()])
    slips = "", "q", text[at] * 2
    swapped = text[:at] + text[at + 1] + text[at] + text[at + 2 :]
    return rng.choice([swapped, *(text[:at] + slip + text[at + 1 :] for slip in slips)])


def another_word(text, rng, word):
    words = text.split()
    words[rng.randrange(len(words))] = word
    return " ".join(words)


# How many words the texts have, and how a copy is made of one. Each text gets two.
COPIES = {
    "punctuation": (3, lambda text, rng: f"“{text.replace(' ', ', ', 1).title()}{rng.choice('.!?…')}”"),
    "a reply's subject": (3, lambda text, rng: rng.choice(["Re: ", "FWD: RE[2]: ", "[EXT] AW:"]) + text),
    "accents": (3, lambda text, rng: text.replace("e", rng.choice("éèëÉ"))),
    "a typo in each": (6, typo),
    "a greeting": (8, lambda text, rng: f"hello {rng.choice(WORDS)} {text}"),
    "a signature": (12, lambda text, rng: f"{text}\n--\n{rng.choice([SIGNATURE, 'Sent from my phone'])}"),
    "a quoted reply": (15, lambda text, rng: f"{sentences(1, 30, rng.random())[0]}\n> {text}"),
    "a number": (25, lambda text, rng: another_word(text, rng, str(rng.randrange(10**6)))),
    "a name in a long text": (400, lambda text, rng: another_word(text, rng, rng.choice(WORDS))),
    "half of a long text": (400, lambda text, rng: text[: len(text) // 2]),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_are_one_family_with_their_original_and_no_other(kind):
    words, copy = COPIES[kind]
    rng, originals = random.Random(0), sentences(100, words)
    found = families(
        [text for original in originals for text in (original, copy(original, rng), copy(original, rng))]
    )
    assert found[::3] == found[1::3] == found[2::3] and len(set(found)) == 100


@pytest.mark.parametrize("kind", ["a typo in each", "a signature", "a number"])
def test_copies_are_found_without_their_original(kind):
    words, copy = COPIES[kind]
    rng = random.Random(0)
    found = families([copy(original, rng) for original in sentences(100, 2 * words) for _ in "12"])
    # Two typos in one word make another word.
    assert sum(one == other for one, other in zip(found[::2], found[1::2], strict=True)) >= 95


def test_scripts_without_spaces_have_copies_too():
    rng = random.Random(0)
    texts = ["".join(chr(rng.randrange(0x4E00, 0x5000)) for _ in range(40)) for _ in range(50)]
    found = families([*texts, *(f"你好，{text[:20]}{text[21:]}。谢谢" for text in texts)])
    assert found[:50] == found[50:] and len(set(found)) == 50


VERBS, NOUNS = ["cancel", "replace", "order", "freeze", "find"], ["card", "transfer", "account", "payment"]
STRANGERS = {
    "another word": lambda rng: [
        f"How do I {verb} my {noun} in the app?" for verb in VERBS for noun in NOUNS
    ],
    "another number in a short text": lambda rng: [f"please tell me where order {n} is" for n in range(3)],
    "a long template": lambda rng: [
        f"{SIGNATURE} Your order of {text} is late. {SIGNATURE}" for text in sentences(300, 2)
    ],
    "a template and a number": lambda rng: [f"{SIGNATURE} Ticket {n}." for n in range(20)],
    "a long signature": lambda rng: [f"{text} {SIGNATURE}" for text in sentences(300, 4)],
    "a few words in all": lambda rng: [" ".join(rng.choices(WORDS[:400:20], k=12)) for _ in range(3000)],
    "no letters": lambda rng: ["🙂", "🙁", "a", "b"],
}


@pytest.mark.parametrize("kind", STRANGERS)
def test_texts_that_share_only_what_many_have_stay_apart(kind):
    texts = list(dict.fromkeys(STRANGERS[kind](random.Random(0))))
    assert len(set(families(texts))) == len(texts)


def test_a_chain_of_stock_parts_does_not_become_one_family():
    parts = sentences(200, 12)
    texts = [
        f"{first} {second} {third}" for first, second, third in zip(parts, parts[1:], parts[2:], strict=False)
    ]
    found = families([*texts, *(f"hello {text}" for text in texts)])
    assert found[:198] == found[198:] and max(Counter(found).values()) == 2


@pytest.mark.parametrize("texts", [[], [""], ["?!", " "], ["\ud800 a", "one two three four five six seven"]])
def test_any_text_can_be_sketched(texts):
    assert len(families(texts)) == len(texts)


def test_a_sketch_does_not_depend_on_the_texts_around_it():
    texts = [*sentences(3, 9), "", "短い文です", *sentences(2, 200)]
    keys, together = sketched(texts)
    alone = [sketched([text]) for text in texts]
    assert keys.tolist() == [key[0] for key, _ in alone]
    np.testing.assert_equal(tuple(together), tuple(together.joined([sketches for _, sketches in alone])))
