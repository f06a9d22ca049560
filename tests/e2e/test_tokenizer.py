"""`tandem tokenize` against llama.cpp and Hugging Face's tokenizers, on seeded text."""

import json
import random
import unicodedata

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import transformers

from harness import hugging_face

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>"]
WORDS = """
    the quick brown fox THE Fox don't I'LL we've x'S 'RE 'd
    0 7 42 1234567 3.14 ½ ² ٣٤ Ⅷ . , ! ?! ... -> == ( ) _ $ € — “ ” < > | <| |> <|im_ <think
    é naïve Ünï ß Привет αβγ 中文 こんにちは 한국어 مرحبا नमस्ते ไทย 😀 👍🏽 ▁
"""
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = TEKKEN.replace(r"\p{M}]+|[", r"\p{M}]+" + CONTRACTION + "|[").replace(
    r"*|\p{N}|", "*" + CONTRACTION + r"|\p{N}{1,3}|"
)
PIECES = [
    *WORDS.split(),
    *["e\u0301", "\u0301", "\u0301\u0308", "\u200d", "\ufe0f", "\ufeff", "\u180e", "\x1c", "\x7f"],
    *[" "] * 12,
    *["  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", "\x0b", "\x85", "\xa0", "\u2028", "\u3000"],
    *SPECIALS,
]


def seeded_text(seed, pieces=20_000):
    return "".join(random.Random(seed).choices(PIECES, k=pieces))


def long_runs(length=5_000):
    return "!".join(character * length for character in "a\n\u0301 7中")


def train(pre_tokenizer, alphabet):
    """Tokens and merges that run across words, so that a word cut wrongly changes the result."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3_000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((seeded_text(seed, 10) for seed in range(1_000, 5_000)), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = [token for token in sorted(model["vocab"], key=model["vocab"].get) if token not in SPECIALS]
    return tokens, [" ".join(pair) for pair in model["merges"] if not {*pair, "".join(pair)} & {*SPECIALS}]


def vocabulary(kind):
    """The tokenizer's keys for a `pre`, or for SentencePiece."""
    types = gguf.TokenType
    if kind == "sentencepiece":
        words, _ = train(tokenizers.pre_tokenizers.Metaspace(split=False), [])
        words = [word for word in words if not set(word) & set("文😀\n")]  # These fall back to bytes.
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + words
        kinds = [types.BYTE] * 256 + [types.NORMAL] * len(words)
        scores = [-float(rank // 3) for rank in range(len(tokens) + len(SPECIALS))]  # With ties.
        keys = {"model": "llama", "pre": None, "merges": None, "scores": scores}
    else:
        byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokens, merges = train(byte_level, byte_level.alphabet())
        kinds = [types.NORMAL] * len(tokens)
        keys = {"pre": kind, "merges": merges}
    return keys | {
        "tokens": SPECIALS + tokens,
        "token_type": [int(t) for t in [types.CONTROL] * 3 + [types.USER_DEFINED] + kinds],
        "bos_token_id": 0,
        "eos_token_id": 2,
        "add_bos_token": None,
    }


@pytest.mark.parametrize("kind", ["qwen2", "qwen35", "llama-bpe", "smollm", "sentencepiece"])
def test_matches_llama_cpp(tandem, llama_cpp, tiny_model, kind):
    keys = vocabulary(kind)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    model = tiny_model("llama", layers=1, vocabulary=len(keys["tokens"]), metadata=metadata)
    for text in [seeded_text(1), seeded_text(2), long_runs()]:
        normal = (
            unicodedata.normalize("NFC", text) if kind.startswith("qwen") else text
        )  # llama.cpp does not.
        assert tandem.tokenize(model, text) == llama_cpp.tokenize(model, normal)


def test_smollm2_matches_hugging_face(tandem, smollm2):
    reference = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    for text in ["", seeded_text(3), long_runs(50_000), "one\x04 two.\x04.\x06."]:
        assert tandem.tokenize(smollm2, text) == reference.encode(text).ids


def save_without_weights(reference, folder, **settings):
    """As a model with just the tensors that opening it takes."""
    reference.save(str(folder / "tokenizer.json"))
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "max_position_embeddings"], 2)
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1} | sizes | settings
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {
        "model.embed_tokens.weight": (reference.get_vocab_size(), 2),
        "model.layers.0.input_layernorm.weight": 2,
        "model.layers.0.self_attn.v_proj.weight": (2, 2),
    }
    safetensors.numpy.save_file(
        {k: np.ones(s, "f4") for k, s in shapes.items()}, folder / "model.safetensors"
    )


@pytest.mark.parametrize("pattern", [TEKKEN, O200K], ids=["tekken", "gpt-4o"])
def test_words_cut_by_case_match_hugging_face(tandem, tmp_path, pattern):
    """llama.cpp is no reference here: it tells capitals from small letters only in ASCII."""
    keys, steps = vocabulary("tekken"), tokenizers.pre_tokenizers
    ids = {token: number for number, token in enumerate(keys["tokens"])}
    pairs = [tuple(merge.split(" ")) for merge in keys["merges"][::2]]  # So some tokens are found only whole.
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, ignore_merges=True))
    words = steps.Split(tokenizers.Regex(pattern), "isolated")
    reference.pre_tokenizer = steps.Sequence(
        [words, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    reference.add_special_tokens(SPECIALS)
    save_without_weights(reference, tmp_path)
    cased = random.Random(6).choices([*PIECES, "É", "ǅ", "ʰ", "ПРИ", "/", "./"], k=20_000)
    for text in ["".join(cased), long_runs(50_000) + "A" * 50_000 + "中A" * 25_000]:
        assert tandem.tokenize(tmp_path, text) == reference.encode(text).ids


@pytest.mark.parametrize("prepend", ["normalizer", "first", "always", "never"])
def test_a_folders_sentencepiece_matches_hugging_face(tandem, tmp_path, prepend):
    words, _ = train(tokenizers.pre_tokenizers.Metaspace(split=False), [])
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    ids = {token: number for number, token in enumerate(tokens)}
    # As Transformers saves a SentencePiece model: every way to make each token, by falling score.
    cuts = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    pairs = [(left, right) for left, right in cuts if left in ids and right in ids]
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, unk_token="<unk>", byte_fallback=True))
    steps = tokenizers.normalizers
    if prepend == "normalizer":
        reference.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    else:
        reference.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
    reference.add_special_tokens(SPECIALS)
    save_without_weights(reference, tmp_path)
    for text in [seeded_text(4) + "Ж", " a<|im_end|> a<|im_end|>a", "<|im_start|>a", long_runs(50_000)]:
        assert tandem.tokenize(tmp_path, text) == reference.encode(text).ids


def test_gemma_4_matches_hugging_face(tandem, tiny_model):
    words, merges = train(tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never", split=False), [])
    random.Random(7).shuffle(merges)  # So that the order of the tokens says nothing.
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    ids = {token: number for number, token in enumerate(tokens)}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    reference = transformers.GemmaTokenizer(ids, pairs).backend_tokenizer
    reference.add_special_tokens(SPECIALS)
    types = [3] * len(SPECIALS) + [6] * 256 + [1] * len(words)
    keys = {"model": "gemma4", "pre": None, "tokens": tokens, "token_type": types, "merges": merges}
    keys |= {"bos_token_id": 0, "add_bos_token": None}
    model = tiny_model("llama", layers=1, metadata={f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    for text in [seeded_text(8) + "Ж", long_runs(50_000)]:
        assert tandem.tokenize(model, text) == [0, *reference.encode(text).ids]


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_gemma_folder_matches_hugging_face(tandem, tmp_path, family):
    """Gemma 3 lists runs of spaces and HTML's tags as added tokens, and one that has no embedding."""
    words, merges = train(tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never", split=False), [])
    added = ["▁▁", "\n\n", "<blockquote>", "</td>", '<|"|>', "<|tool_call>"]
    marks = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokens = dict.fromkeys([*marks, *(f"<0x{byte:02X}>" for byte in range(256)), *words, *added])
    ids = {token: number for number, token in enumerate(tokens)}
    reference = transformers.GemmaTokenizer(ids, [tuple(m.split(" ")) for m in merges]).backend_tokenizer
    reference.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
    save_without_weights(reference, tmp_path, model_type=family, sliding_window=4, bos_token_id=2)
    reference.add_special_tokens(["<image_soft_token>"])
    reference.save(str(tmp_path / "tokenizer.json"))
    for text in ["a  b\n\n    </td>Ж<eos>", seeded_text(9).replace("▁", "")]:
        bos = [ids["<bos>"]] if family == "gemma4" else []  # Whatever its files say.
        assert tandem.tokenize(tmp_path, text) == bos + reference.encode(text).ids


def unnormalized_text():
    """Every character that a normal form changes, whole and in parts, and seeded heaps of those parts."""
    # By Unicode 3.2, whose characters every implementation's tables have.
    old = unicodedata.ucd_3_2_0
    known = [c for c in map(chr, range(0x20, 0x20000)) if old.category(c) not in ("Cn", "Cs", "Co")]
    whole = [c for c in known if old.decomposition(c)] + list("가각힣")
    parts = [unicodedata.normalize("NFD", c) for c in whole]
    heap = [*"aeouAEOU가각\u11a7" * 20, *"".join(parts[::9]), *(c for c in known if old.combining(c))]
    return " ".join([*whole, *parts, "".join(random.Random(5).choices(heap, k=30_000))])


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD", None])
def test_a_folders_normal_form_matches_hugging_face_and_survives_conversion(tandem, tmp_path, form):
    folder = hugging_face.write(tmp_path / "model", "qwen3")
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.normalizer = getattr(tokenizers.normalizers, form)() if form else None
    reference.save(str(folder / "tokenizer.json"))
    tandem("convert", folder, tmp_path / "model.gguf", "--type", "F32")
    text = unnormalized_text() + "<|im_end|>\u0338"
    for model in [folder, tmp_path / "model.gguf"]:
        assert tandem.tokenize(model, text) == reference.encode(text).ids


def test_an_unknown_normalizer_is_named(tandem, tmp_path):
    folder = hugging_face.write(tmp_path / "model", "qwen3")
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.normalizer = tokenizers.normalizers.Lowercase()
    reference.save(str(folder / "tokenizer.json"))
    assert "'Lowercase'" in tandem("tokenize", folder, "-p", "Hi", status=1).stderr


def test_bytes_that_the_vocabulary_lacks_are_reported(tandem, smollm2):
    result = tandem("tokenize", smollm2, "-p", "one\x04 two")
    assert json.loads(result.stdout) == tandem.tokenize(smollm2, "one two")
    assert "left out 1 byte" in result.stderr


def test_an_unknown_pre_tokenizer_is_named(tandem, tiny_model):
    model = tiny_model("llama", metadata={"tokenizer.ggml.pre": "falcon"})
    assert "'falcon'" in tandem("tokenize", model, "-p", "Hi", status=1).stderr
