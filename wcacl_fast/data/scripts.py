"""Scripts that put no spaces between their words."""

import re

# Han and kana, where a character can stand for a word. Others need more than one to mean anything.
BY_CHARACTER = re.compile(
    "[\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]"
)
# With Thai, Lao, Burmese and Khmer.
UNSPACED = re.compile(f"{BY_CHARACTER.pattern}|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
