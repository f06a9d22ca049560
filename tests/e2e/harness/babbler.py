"""A random model whose tokens cross the edges of JSON and tags. Only a constraint keeps its replies valid."""

from pathlib import Path

from harness import tiny_gguf
from harness.reciter import spelling
from harness.vocabulary import CHATML, byte_pair_encoding

# Without a bias for these, most strings, lists and thoughts would go on for hundreds of tokens.
ENDS = ['"', '",', '"}', '":', "}", "]", ",", "\n</parameter>\n", "</parameter>", "<|im_end|>"]
ENDS += ["</think>", "[/THINK]"]
# Of Gemma 4, gpt-oss and Muse Glimmer. Only a model that asks has them.
MORE_ENDS = ['<|"|>', "<channel|>", "<|end|>", "<|eom|>", "</atem:parameter>"]
TRAPS = [
    "\\u",
    "\\ud83d",
    "\\n",
    "\t\t",
    "é",
    "😀",
    "e99",
    ".5",
    "00",
    "\n\n",
    "\n<",
    '"]}',
    "<think>",
    "<tool_call>",
]

_PLAIN, _MERGES = byte_pair_encoding(300)
_TOKENS = list(dict.fromkeys(_PLAIN + [spelling(piece) for piece in ENDS + TRAPS]))
_ALL = _TOKENS + MORE_ENDS


def bias(strength: float = 3, pieces: list[str] = ENDS) -> dict[str, float]:
    return {str(_ALL.index(spelling(piece))): strength for piece in pieces}


def write(path: Path, template: str = CHATML, more_ends: bool = False) -> Path:
    tokens = _ALL if more_ends else _TOKENS
    metadata = tiny_gguf.vocabulary_keys(tokens, _MERGES) | {"tokenizer.chat_template": template}
    shape = {"layers": 1, "width": 64, "heads": 2, "ffn": 64, "context": 16384}
    return tiny_gguf.write(path, "qwen3", vocabulary=len(tokens), metadata=metadata, **shape)
