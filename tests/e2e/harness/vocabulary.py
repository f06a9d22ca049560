"""A small byte-level BPE vocabulary with ChatML's special tokens."""

import itertools
import string

from tokenizers.pre_tokenizers import ByteLevel

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_pair_encoding(size):
    """Returns `size` tokens (every byte, then pairs of letters, then CONTROL_TOKENS) and the merges."""
    tokens = sorted(ByteLevel.alphabet())
    wanted = size - len(tokens) - len(CONTROL_TOKENS)
    letters = string.ascii_letters
    merges = list(itertools.islice(itertools.product("Ġ" + letters, letters), wanted))
    assert len(merges) == wanted, f"cannot make {size} tokens"
    return tokens + [left + right for left, right in merges] + CONTROL_TOKENS, merges
