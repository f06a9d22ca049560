"""`tandem plan`, on the header of the full-size 35B and against what a run allocates."""

import json
import re

import pytest

from harness import hugging_face
from harness.full_size import write

K80_BYTES = 11441 << 20
K80 = ["--profile", "k80"]
DIES_ALONE = ["--host-experts", "off"]


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("plan") / "35b.gguf", "Qwen3.5-35B-A3B", "Q3_K")
    yield path
    path.unlink()


def plan(tandem, *arguments, status=0):
    return json.loads(tandem("plan", *arguments, "--json", "-", status=status).stdout)


@pytest.mark.parametrize(("scheme", "barriers"), [("tp", 80), ("layer", 1), ("stream", 3)])
def test_the_35b_fits_two_k80_dies(tandem, full_size, scheme, barriers):
    report = plan(tandem, full_size, *K80, "--scheme", scheme, "--ctx", 32768)
    assert (report["format"], report["version"], report["fits"]) == ("tandem.plan", 1, True)
    assert (
        report["config"].items() >= {"scheme": scheme, "dies": "cuda:0,1", "ctx": 32768, "chunk": 512}.items()
    )
    assert report["hardware"]["profile"] == "k80"
    assert report["barriers_per_token"] == barriers  # Under stream, only the head repays a hand-off.
    assert len(report["dies"]) == 2
    for die in report["dies"]:
        assert die["weights_bytes"] < die["total_bytes"] < die["capacity_bytes"] == K80_BYTES
        parts = ["weights_bytes", "cache_bytes", "work_bytes", "overhead_bytes"]
        assert die["total_bytes"] == sum(die[part] for part in parts)
    on_dies = full_size.stat().st_size - 248320 * 8 * 110  # The embedding stays on the host.
    assert sum(die["weights_bytes"] for die in report["dies"]) == pytest.approx(on_dies, rel=0.01)
    assert report["predicted_ms"] > report["bytes_per_token"] / (2 * 150e6)
    assert 0 < report["predicted_prefill_tokens_per_s"] < 2 * 1.5e12 / (2 * 2e9)  # Over 2e9 weights a token.


def test_the_35b_does_not_fit_one_die_and_the_plan_is_saved_anyway(tandem, full_size, tmp_path):
    file = tmp_path / "plan.json"
    flags = [*K80, *DIES_ALONE, "--scheme", "single", "--ctx", 32768]
    result = tandem("plan", full_size, *flags, "--json", file, status=1)
    report = json.loads(file.read_text())
    (die,) = report["dies"]
    assert report["fits"] is False
    assert die["total_bytes"] > die["capacity_bytes"] == K80_BYTES
    assert f"{die['total_bytes']} bytes" in report["reason"]
    assert report["reason"] in result.stderr
    assert "does not fit" in result.stdout
    managed = plan(tandem, full_size, *K80, "--scheme", "single", "--memory", "managed", status=1)
    assert "cannot page" in managed["reason"]


def test_the_table_shows_the_plan_and_calls_a_prediction_one(tandem, full_size):
    report = plan(tandem, full_size, *K80)
    result = tandem("plan", full_size, *K80)
    assert re.search(r"auto: --scheme tp \(predicted.*layer.*stream", result.stderr)
    assert f"auto: --ctx {report['config']['ctx']} (the model's own is 262144" in result.stderr
    assert report["config"]["ctx"] > 32768
    for die in report["dies"]:
        (row,) = [line for line in result.stdout.splitlines() if line.startswith(die["name"])]
        assert row.split()[-2:] == [f"{die['total_bytes'] / 2**20:.1f}", "11441.0"]
    assert re.search(rf"Prediction.*\n.* {report['predicted_ms']:.2f} ms per token", result.stdout)
    assert "150 GB/s" in result.stdout


def test_dies_and_sequences_are_as_listed(tandem, full_size):
    flags = [full_size, *K80, "--dies", "cuda:0,1,2,3,4,5", "--scheme", "tp", "--layer-split", "2,1,1"]
    report = plan(tandem, *flags)
    assert report["config"].items() >= {"tp_size": 2, "layer_split": [2, 1, 1]}.items()
    stages = [(die["first_layer"], die["layers"]) for die in report["dies"]]
    assert stages == [(0, 20)] * 2 + [(20, 10)] * 2 + [(30, 10)] * 2

    def cache_bytes(sequences, tokens):
        pool = ["--ctx", 1024, "--parallel", sequences, "--cache-tokens", tokens, "--draft", "off"]
        return plan(tandem, *flags, *pool)["dies"][0]["cache_bytes"]

    # The first die has half of 15 recurrent states, and one KV head of 5 attention layers.
    assert cache_bytes(3, 1024) - cache_bytes(1, 1024) == 15 * (32 * 128 * 128 + 4 * 8192) * 4
    assert cache_bytes(3, 2048) - cache_bytes(3, 1024) == 1024 * 5 * 2 * 256 * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--profile k40", "give k80, m40, p40, p100, v100"),
        ("--type Q9", "Q3_K"),
        ("--pure", "--type"),
        ("--depth 0,-1", "--depth"),
        ("--depth 4097 --ctx 4096", "beyond --ctx 4096"),
        ("--profile k80 --dies cpu:2", "cuda:0,1,2,3"),
        ("--profile k80 --tp-size 3", "does not divide 2"),
        ("--profile k80 --dies cuda:0,1,2 --scheme stream", "exactly two"),
        ("--die-memory 8", "8GiB"),
    ],
)
def test_wrong_usage_is_found_before_the_model_is_opened(tandem, line, message):
    result = tandem("plan", "absent.gguf", *line.split(), status=2)
    assert message in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("scheme", ["tp", "layer", "stream"])
def test_a_run_takes_what_was_planned_and_is_refused_beyond_it(tandem, tiny_model, dies, scheme):
    flags = [tiny_model("qwen35moe"), "--dies", dies, "--scheme", scheme, "--chunk", 16, "--layer-split"]
    flags.append("1" if scheme == "tp" else "2,1")
    flags += ["--draft", "lookup"]  # Under auto, bench has none.
    planned = plan(tandem, *flags, "--ctx", 512)["dies"]
    flags += ["--die-memory", f"{max(die['total_bytes'] for die in planned)}B"]
    bench = ["bench", *flags, "--pp", 0, "--tg", 1, "--reps", 1, "--json", "-"]
    used = json.loads(tandem(*bench, "--ctx", 512).stdout)["dies"]
    for field in ["weights_bytes", "cache_bytes"]:
        assert [die[field] for die in used] == [die[field] for die in planned]
    assert "The largest context that fits is --ctx " in tandem(*bench, "--ctx", 100000, status=1).stderr


def test_shapes_that_gpus_cannot_run_are_refused_before_loading(tandem, tiny_model):
    result = tandem("plan", tiny_model("qwen3", head_size=36), "--profile", "k80", status=1)
    assert "a multiple of 8" in result.stderr
    assert "--dies cpu:2" in result.stderr


def test_a_plan_shows_what_crosses_the_link(tandem, full_size, tmp_path):
    flags = [full_size, *K80, "--scheme", "stream"]
    report = plan(tandem, *flags)
    assert report["remote_share"] == pytest.approx(248320 * 880 / 16 / report["bytes_per_token"])
    assert f"{report['remote_share']:.1%} of a token's weight bytes" in tandem("plan", *flags).stdout
    tandem("plan", *flags, "--stream-share", 0.25, "--json", tmp_path / "p.json")
    assert re.search(r"Across the link +2[45]\.\d", tandem("report", tmp_path / "p.json").stdout)
    assert "remote_share" not in plan(tandem, full_size, *K80, "--scheme", "tp")


def test_auto_takes_one_die_if_that_is_fastest_and_none_was_listed(tandem, tiny_model):
    report = plan(tandem, tiny_model("qwen3"), "--profile", "v100")
    assert (report["config"]["scheme"], report["config"]["dies"], len(report["dies"])) == (
        "single",
        "cuda:0",
        1,
    )
    assert len(plan(tandem, tiny_model("qwen3"), "--profile", "v100", "--dies", "cuda:0,1")["dies"]) == 2
    assert len(plan(tandem, tiny_model("qwen3"), "--dies", "cpu:2")["dies"]) == 2


@pytest.mark.parametrize(
    ("profile", "mib", "pages"),
    [("m40", 22945, False), ("P40", 22919, True), ("p100", 16280, True), ("v100", 16160, True)],
)
def test_other_cards_have_profiles(tandem, full_size, profile, mib, pages):
    flags = [full_size, "--profile", profile, "--dies", "cuda:0", *DIES_ALONE]
    report = plan(tandem, *flags)
    assert (report["hardware"]["profile"], report["dies"][0]["capacity_bytes"]) == (
        profile.lower(),
        mib << 20,
    )
    assert "none was measured" in report["assumptions"][0]
    assert ("--memory managed" in plan(tandem, *flags, "--die-memory", "8GiB", status=1)["reason"]) == pages


@pytest.mark.parametrize(
    ("flags", "tflops"), [("--kernels volta", 48), ("--kernels kepler", 7.07), ("--math exact", 7.07)]
)
def test_a_profile_has_no_tensor_cores_where_flags_forbid_them(tandem, full_size, flags, tflops):
    report = plan(tandem, full_size, "--profile", "v100", *flags.split())
    assert f"does {tflops} TFLOP/s" in report["assumptions"][1]


@pytest.mark.parametrize("machine", [[*K80, "--scheme", "tp"], ["--dies", "cpu:1"]], ids=["k80", "cpu"])
def test_predictions_count_attention_at_each_depth(tandem, full_size, machine):
    result = tandem(
        "plan", full_size, *machine, "--ctx", 65536, "--depth", "0,32768,65536", "--json", "-", status=None
    )
    report = json.loads(result.stdout)
    assert [row["depth"] for row in report["predictions"]] == [0, 32768, 65536]
    decode = [row["predicted_ms"] for row in report["predictions"]]
    prefill = [1 / row["predicted_prefill_tokens_per_s"] for row in report["predictions"]]
    assert decode[0] == report["predicted_ms"]
    for shallow, deep, deeper in [decode, prefill]:
        assert deep > 1.1 * shallow
        assert deeper - deep == pytest.approx(deep - shallow, rel=0.1)
    assert re.search(rf"{decode[1]:.2f} ms per token .* at depth 32768", result.stderr)


def test_a_context_on_auto_holds_the_depth(tandem, full_size):
    flags = [full_size, *K80, *DIES_ALONE, "--die-memory", "9000MiB"]
    assert plan(tandem, *flags, "--depth", 4096)["config"] == plan(tandem, *flags)["config"]
    assert plan(tandem, *flags, "--depth", 262144, status=1)["config"]["ctx"] == 262144


@pytest.mark.parametrize("flag", ["--ctx", "--depth"])
def test_a_context_beyond_the_models_own_is_warned_of(tandem, full_size, flag):
    for tokens, warns in [(262144, False), (262145, True)]:
        errors = tandem("plan", full_size, *K80, flag, tokens, status=None).stderr
        assert errors.count("the model was trained for 262144 tokens") == warns


def test_each_remedy_that_is_named_works(tandem, full_size):
    flags = {"--profile": "k80", "--type": "Q3_K", "--parallel": 64, "--ctx": 262144, "--host-experts": "off"}

    def words(given):
        return [word for pair in given.items() for word in pair]

    reason = plan(tandem, full_size, "--pure", *words(flags), status=1)["reason"]
    remedies = dict(re.findall(r"(--parallel|--kv|--type|--ctx|--host-experts) (\w+)", reason))
    assert remedies.keys() == {"--parallel", "--kv", "--type", "--ctx", "--host-experts"}
    count = int(re.search(r"more dies \((\d+)", reason)[1])
    remedies["--dies"] = "cuda:" + ",".join(map(str, range(count)))
    for flag, value in remedies.items():
        assert plan(tandem, full_size, "--pure", *words(flags | {flag: value}))["fits"]


@pytest.mark.parametrize(
    ("architecture", "options", "kind"),
    [
        ("llama", {"tie_word_embeddings": True}, ["Q8_0"]),
        ("qwen2", {"dtype": "bfloat16"}, ["Q4_0", "--pure"]),
        ("qwen3", {"hidden_size": 256}, ["Q3_K"]),
        ("qwen3moe", {"hidden_size": 256}, ["Q4_K"]),
        ("qwen35", {"dtype": "float16"}, ["Q4_0"]),
        ("qwen35moe", {"vision": True, "dtype": "bfloat16"}, ["Q3_K", "--pure"]),
    ],
)
def test_a_bare_config_gives_the_plan_of_the_model_itself(tandem, tmp_path, architecture, options, kind):
    def plan_of(model, *flags):
        report = plan(tandem, model, *K80, "--scheme", "tp", *flags)
        return {key: report[key] for key in ["dies", "config", "predictions"]}, report["model"][
            "bytes_by_type"
        ]

    folder = hugging_face.write(tmp_path / "model", architecture, **options)
    bare = tmp_path / "bare"
    bare.mkdir()
    (bare / "config.json").write_bytes((folder / "config.json").read_text().encode("utf-16"))
    assert plan_of(bare / "config.json") == plan_of(folder)
    tandem("convert", folder, tmp_path / "m.gguf", "--type", *kind)
    for source in [bare, folder]:
        assert plan_of(source, "--type", *kind) == plan_of(tmp_path / "m.gguf")


def test_a_config_that_says_too_little_is_refused(tandem, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    config |= dict.fromkeys(["hidden_size", "intermediate_size", "max_position_embeddings"], 64)
    for change, flags, fault in [
        ({}, [], "--type"),
        ({"vocab_size": None}, ["--type", "F16"], "vocab_size"),
        ({"vocab_size": 2**40}, ["--type", "F16"], "tokens, and up to"),
        ({"num_hidden_layers": 2**30}, ["--type", "F16"], "block_count"),
        ({"mlp_bias": True}, ["--type", "F16"], "mlp_bias"),
        ({"model_type": "gemma"}, ["--type", "F16"], "gemma"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        assert fault in tandem("plan", tmp_path, *K80, *flags, status=1).stderr


def test_fragments_are_counted_for_every_hand_off_of_streaming(tandem, full_size):
    def driver_bytes(graphs):
        flags = ["--scheme", "stream", "--stream-share", 0.5, "--draft", "off", "--graphs", graphs]
        report = plan(tandem, full_size, "--profile", "k80", "--ctx", 2048, *flags)
        return report["dies"][0]["overhead_bytes"]

    graphs = (driver_bytes("fragments") - driver_bytes("whole")) / (128 << 10)
    assert graphs >= 5 * 40  # A die takes part in the hand-off of each of a layer's five products.


def test_a_pool_on_auto_leaves_room_for_the_fragments_that_nccl_may_need(tandem, full_size):
    flags = [full_size, "--profile", "k80", "--scheme", "tp", "--comm", "nccl", "--parallel", 16]
    flags += ["--draft", "off", "--ctx", "64k"]
    pool = re.search(r"auto: (--cache-tokens \d+)", tandem("plan", *flags).stderr)[1].split()
    tandem("plan", *flags, *pool, "--host-experts", "off", "--graphs", "fragments")
