"""`hf:` downloads, against a mock hub."""

import concurrent.futures
import email.utils
import fcntl
import json
import os
import shutil
import signal
import time

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from harness.edited_gguf import EditedGguf
from harness.mock_hub import COMMIT, REPOSITORY, MockHub, describe
from harness.program import run, started, wait_until

FILE = "model-Q8_0.gguf"


@pytest.fixture
def hub(tiny_model):
    hub = MockHub()
    hub.files = {"README.md": b"Hello", FILE: tiny_model("qwen3", layers=1).read_bytes()}
    yield hub
    hub.close()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home" / "hub" / "models--owner--model"


@pytest.fixture
def env(hub, tmp_path):
    return hub.environment(tmp_path)


@pytest.fixture
def fetch(tandem, env):
    """Opens the model, and returns standard error. Keywords are environment variables."""

    def open_model(quant=":Q8_0", status=0, repository=REPOSITORY, **more):
        result = tandem("tokenize", f"hf:{repository}{quant}", "-p", "Hi", status=status, env=env | more)
        assert status or json.loads(result.stdout)
        return result.stderr

    return open_model


def cached(cache):
    snapshot = cache / "snapshots" / COMMIT
    return {str(p.relative_to(snapshot)): p.read_bytes() for p in snapshot.rglob("*") if p.is_file()}


def part_of(cache, hub):
    (cache / "blobs").mkdir(parents=True, exist_ok=True)
    return cache / "blobs" / (describe(FILE, hub.files[FILE])["lfs"]["oid"] + ".incomplete")


def folder_files(architecture="LlamaForCausalLM"):
    """The least that passes for a sharded safetensors model with a tokenizer."""
    sizes = ["hidden_size", "intermediate_size", "max_position_embeddings"]
    config = {"architectures": [architecture], "num_hidden_layers": 1, "num_attention_heads": 1}
    shards = {
        "a.safetensors": {"model.embed_tokens.weight": np.ones((2, 2), "f4")},
        "b.safetensors": {"model.layers.0.input_layernorm.weight": np.ones(2, "f4")},
    }
    steps = [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]
    documents = {
        "config.json": config | dict.fromkeys(sizes, 2),
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": {"H": 0, "i": 1}, "merges": []},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        },
        "model.safetensors.index.json": {"weight_map": {min(t): name for name, t in shards.items()}},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {name: safetensors.numpy.save(tensors) for name, tensors in shards.items()}


def test_downloads_once_into_the_standard_cache(fetch, hub, cache):
    fetch()
    path = huggingface_hub.try_to_load_from_cache(REPOSITORY, FILE, cache_dir=cache.parent)
    assert os.readlink(path) == "../../blobs/" + part_of(cache, hub).stem
    assert cached(cache) == {FILE: hub.files[FILE]}
    assert huggingface_hub.scan_cache_dir(cache.parent).warnings == []

    hub.requests.clear()
    fetch()
    fetch("")
    fetch(HF_HUB_OFFLINE=1)
    assert hub.requests == []


def test_a_mirror_that_lists_only_the_branch(fetch, hub, cache):
    hub.lists_commits = False
    hub.files |= {f"{i}.txt": b"More than one page" for i in range(4)}
    fetch()
    assert cached(cache) == {FILE: hub.files[FILE]}


def test_hub_cache_overrides_home(fetch, tmp_path):
    fetch(HF_HUB_CACHE=tmp_path / "mes modèles")
    assert [path.name for path in tmp_path.iterdir()] == ["mes modèles"]


def test_offline_asks_nobody(fetch, hub):
    assert "HF_HUB_OFFLINE" in fetch(status=1, HF_HUB_OFFLINE="TRUE")
    assert hub.requests == []


def test_another_clients_download_serves_with_and_without_the_hub(fetch, hub, cache):
    fetch()
    shutil.rmtree(cache / ".tandem")
    fetch(HF_HUB_OFFLINE=1)
    assert "using the cached" in fetch(HF_ENDPOINT=hub.url + "/elsewhere")
    fetch()
    assert len(hub.downloads()) == 1


def test_a_cached_file_outlives_a_newer_commit(fetch, hub):
    fetch()
    hub.commit = "f" * 40
    hub.files["model-F16.gguf"] = hub.files[FILE] + bytes(32)
    fetch(":F16")
    hub.requests.clear()
    fetch()
    assert hub.requests == []


def test_a_choice_does_not_depend_on_what_is_cached(fetch, hub):
    hub.files |= {"model-Q4_K_M.gguf": bytes(2048), "mmproj-F16.gguf": b"vision"}
    fetch()
    for quant in ["", ":F16"]:
        message = fetch(quant, status=1)
        assert FILE in message
        assert "model-Q4_K_M.gguf  2.0 KiB" in message
        assert "mmproj" not in message


@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_side_files_do_not_hide_the_model(fetch, hub, cache, quant):
    names = [f"{kind}-{FILE}" for kind in ["mtp", "dflash", "eagle3", "draft", "mmproj"]]
    names += ["MTP/model-Q8_0-MTP.gguf", "model-DFlash-Q8_0.gguf", "extra/imatrix_unsloth.gguf"]
    hub.files |= dict.fromkeys(names, b"beside")
    fetch(quant)
    assert cached(cache) == {FILE: hub.files[FILE]}


def test_the_mtp_file_comes_with_a_model_that_can_use_it(fetch, hub, cache, tiny_model):
    model = {FILE: tiny_model("qwen35", layers=2).read_bytes(), "mtp-model-F16.gguf": b"beside"}
    hub.files = model | {"mtp-other-F16.gguf": b"another model's"}
    assert "MTP file is left out" in fetch()
    assert cached(cache) == model


def test_a_set_of_shards(fetch, hub, cache, llama_cpp, tiny_model, tmp_path):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 6, tiny_model("qwen3", layers=1), tmp_path / "m")
    shards = {f"F32/a #1 ü {path.name}": path.read_bytes() for path in tmp_path.glob("m-*.gguf")}
    assert len(shards) > 1
    hub.files |= shards
    fetch(":f32")
    assert cached(cache) == shards


def test_safetensors_come_with_nothing_needless(fetch, hub, cache):
    hub.files |= folder_files() | {"consolidated.safetensors": b"again", "onnx/config.json": b"{}"}
    fetch("")
    assert cached(cache) == folder_files()


def test_named_chat_templates_come_too_and_a_cache_without_them_still_opens(fetch, hub, cache):
    name = "additional_chat_templates/tool_use.jinja"
    wanted = folder_files() | {name: b"{{ tools }}"}
    hub.files = wanted | {"additional_chat_templates/notes.md": b"Hello", "onnx/other.jinja": b"Hello"}
    fetch("")
    assert cached(cache) == wanted
    (cache / "snapshots" / COMMIT / name).unlink()
    assert name in fetch("", HF_HUB_OFFLINE=1)
    fetch("")
    assert cached(cache) == wanted


def test_an_unknown_architecture_is_refused_before_its_weights(fetch, hub):
    hub.files = folder_files("GemmaForCausalLM")
    assert "GemmaForCausalLM" in fetch("", status=1)
    assert hub.downloads() == []


@pytest.mark.parametrize(
    "faults",
    [["cut"] * 5, [503, 429], ["silent"], ["cut", "no_ranges"], ["corrupt"]],
    ids=lambda faults: "-".join(map(str, faults)),
)
def test_passing_faults_are_mended(fetch, hub, cache, faults):
    hub.faults = list(faults)
    fetch(HF_HUB_DOWNLOAD_TIMEOUT=1)
    assert len(hub.downloads()) == len(faults) + (faults[-1] != "no_ranges")
    assert cached(cache) == {FILE: hub.files[FILE]}


@pytest.mark.parametrize(
    ("server", "headers"),
    [
        ("hub", {"RateLimit": '"api";r=0;t=1'}),
        ("storage", {"RateLimit": '"pages";r=7;t=200, "resolvers"; r=0; t=1'}),
        ("hub", {"Retry-After": 2}),
    ],
)
def test_a_rate_limit_is_waited_out(fetch, hub, server, headers):
    hub.refusals[server] = [headers]
    assert "waiting 2s" in fetch()
    refused, again, *_ = [request for request in hub.requests if request.server == server]
    assert again.time - refused.time >= 2


@pytest.mark.parametrize("header", ["RateLimit", "Retry-After", "Retry-After as a date"])
def test_a_long_wait_is_left_to_the_user(fetch, hub, header):
    date = email.utils.formatdate(time.time() + 5000, usegmt=True)
    value = {"RateLimit": '"api";r=0;t=5000', "Retry-After": 5000}.get(header, date)
    hub.refusals["hub"] = [{header.split()[0]: value}]
    message = fetch(status=1)
    assert "for another 1h2" in message
    assert "HF_TOKEN" in message
    assert len(hub.requests) == 1


def test_a_rate_limit_that_never_lifts_ends_the_run(fetch, hub):
    hub.refusals["hub"] = [{"RateLimit": '"api";r=0;t=0'}] * 9
    assert fetch(status=1).count("waiting 1s") == 3
    assert len(hub.requests) == 4


@pytest.mark.parametrize("value", ['"api";r=5;t=5000', '"api";r=0;t=-5', "soon"])
def test_headers_that_ask_for_no_wait_get_the_usual_retry(fetch, hub, value):
    hub.refusals["hub"] = [{"RateLimit": value, "Retry-After": "soon"}]
    assert "waiting" not in fetch()


def test_a_stall_half_way_is_resumed(fetch, hub):
    hub.faults = ["stall"]
    fetch(HF_HUB_DOWNLOAD_TIMEOUT=1)
    assert hub.downloads()[-1].headers["Range"] == f"bytes={len(hub.files[FILE]) // 2}-"


def test_gives_up_in_the_end_and_the_next_run_resumes(fetch, hub, cache):
    hub.faults = ["cut"] + [500] * 4
    assert "HTTP 500" in fetch(status=1)
    assert cached(cache) == {}
    fetch()
    assert hub.downloads()[-1].headers["Range"] == f"bytes={len(hub.files[FILE]) // 2}-"
    assert not part_of(cache, hub).exists()


def data_files(cache):
    return [path for path in cache.parent.rglob("*") if path.is_file() and path.stat().st_size > 0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_an_interrupted_download_leaves_only_what_the_next_run_resumes(
    tandem, fetch, env, hub, cache, number
):
    hub.faults = ["stall"]
    part, half = part_of(cache, hub), len(hub.files[FILE]) // 2
    with started(tandem.path, "run", f"hf:{REPOSITORY}", "-p", "Hi", env=env) as process:
        wait_until(lambda: part.exists() and part.stat().st_size == half, process)
        process.send_signal(number)
        assert process.wait(60) == -number
    assert data_files(cache) == [part]
    fetch()
    assert hub.downloads()[-1].headers["Range"] == f"bytes={half}-"
    assert cached(cache) == {FILE: hub.files[FILE]}


def test_a_disk_that_fills_is_not_retried_and_the_next_run_resumes(tandem, fetch, env, hub, cache):
    command = [tandem.path, "tokenize", f"hf:{REPOSITORY}", "-p", "Hi"]
    assert "free some space" in run("prlimit", "--fsize=100000", *command, env=env, status=1).stderr
    assert data_files(cache) == [part_of(cache, hub)]
    fetch()
    assert [request.headers["Range"] for request in hub.downloads()] == [None, "bytes=100000-"]


def test_a_cached_model_that_was_damaged_says_what_to_delete(fetch, hub, cache):
    fetch()
    (cache / "snapshots" / COMMIT / FILE).write_bytes(bytes(len(hub.files[FILE])))
    assert f"after deleting {cache}\n" in fetch(status=1)
    shutil.rmtree(cache)
    fetch()


@pytest.mark.parametrize("size", [100, 10**7])
def test_a_damaged_part_is_replaced(fetch, hub, cache, size):
    part_of(cache, hub).write_bytes(bytes(size))
    fetch()
    assert cached(cache) == {FILE: hub.files[FILE]}


@pytest.mark.parametrize(("fault", "message"), [("corrupt", "hash"), ("long", "larger than the size")])
def test_wrong_data_is_never_kept(fetch, hub, cache, fault, message):
    hub.faults = [fault] * 2
    assert message in fetch(status=1)
    assert sum(path.stat().st_size for path in (cache / "blobs").iterdir()) == 0


def test_free_space_is_checked_first(fetch, hub):
    hub.misstated[FILE] = {"lfs": {"oid": "a" * 64, "size": 2**52}}
    assert "not enough disk space" in fetch(status=1)
    assert hub.downloads() == []


def test_the_token_goes_to_the_hub_alone(fetch, hub):
    hub.token = "hf_secret"
    hub.files |= folder_files()
    fetch("", HF_TOKEN="hf_secret")
    seen = {(request.server, request.headers["Authorization"]) for request in hub.requests}
    assert seen == {("hub", "Bearer hf_secret"), ("storage", None)}


def test_a_gated_model_is_explained_and_opens_with_the_stored_token(fetch, hub, tmp_path):
    hub.token = "hf_secret"
    assert f"gated; accept its terms at {hub.url}/{REPOSITORY}" in fetch(status=1)
    (tmp_path / "home" / "token").write_bytes(b"hf_secret\r\n")
    fetch()


def test_a_withheld_hash_means_a_gated_model(fetch, hub):
    hub.misstated[FILE] = {"lfs": {"oid": "*" * 64, "size": 5}}
    assert "gated" in fetch(status=1)


def test_a_missing_model_is_explained(fetch, tmp_path):
    assert "owner/typo was not found" in fetch(repository="owner/typo", status=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("repository", ["", "name", "a/b/c", "../name", "owner/..", "owner/na me"])
def test_a_malformed_name_is_refused(fetch, hub, repository):
    assert "not of the form hf:OWNER/NAME" in fetch(repository=repository, status=1)
    assert hub.requests == []


@pytest.mark.parametrize("entry", [{"path": "../../" + FILE}, {"lfs": {"oid": "../" + "a" * 61, "size": 5}}])
def test_a_listing_cannot_lead_out_of_the_cache(fetch, hub, tmp_path, entry):
    hub.misstated[FILE] = entry
    assert "unsafe name" in fetch(status=1)
    assert list(tmp_path.iterdir()) == []


def test_a_proxy_is_used(fetch, hub):
    hub.files = {FILE: hub.files[FILE]}
    fetch(":F16", status=1, HF_ENDPOINT=hub.storage_url, http_proxy=hub.url)
    assert {(r.server, "http://" + r.headers["Host"]) for r in hub.requests} == {("hub", hub.storage_url)}


def test_runs_at_the_same_time_share_one_download(fetch, hub):
    hub.faults = [503]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(fetch, [":Q8_0"] * 3))
    assert len(hub.downloads()) == 2


def test_the_wait_for_another_process_ends(fetch, hub, cache):
    lock = cache.parent / ".locks" / cache.name / part_of(cache, hub).with_suffix(".lock").name
    lock.parent.mkdir(parents=True)
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another process" in fetch(status=1, HF_HUB_DOWNLOAD_TIMEOUT=1)


@pytest.fixture
def plan(tandem, env):
    """The plan for a model, without its name; or standard error."""

    def make(model, *flags, status=0, **more):
        result = tandem(
            "plan", model, "--profile", "k80", *flags, "--json", "-", status=status, env=env | more
        )
        if status:
            return result.stderr
        report = json.loads(result.stdout)
        del report["model"]["source"]
        return report

    return make


@pytest.fixture
def model(hub, tiny_model, tmp_path):
    """The hub's file, with a header that takes several requests, and the one tensor that is read to plan."""
    edited = EditedGguf(tiny_model("llama"))
    edited.keys["general.description"] = "long " * 20000
    edited.tensors["rope_freqs.weight"] = np.linspace(1, 8, 32, dtype="f4")
    path = edited.save(tmp_path / "model.gguf")
    hub.files[FILE] = path.read_bytes()
    return path


def test_a_plan_reads_only_the_header_and_leaves_the_cache_alone(plan, fetch, hub, cache, model):
    assert plan(f"hf:{REPOSITORY}") == plan(model)
    ends = [int(request.headers["Range"].split("-")[1]) for request in hub.downloads()]
    header = gguf.GGUFReader(model).data_offset
    assert ends[-2] < header <= ends[-1] < min(4 * header, len(hub.files[FILE]) / 4)
    assert not cache.parent.exists()
    assert "HF_HUB_OFFLINE" in plan(f"hf:{REPOSITORY}", status=1, HF_HUB_OFFLINE=1)

    fetch()
    hub.requests.clear()
    assert plan(f"hf:{REPOSITORY}") == plan(model)
    assert hub.requests == []


@pytest.mark.parametrize("fault", ["cut", 503, "no_ranges"])
def test_a_header_arrives_despite_a_fault(plan, hub, model, fault):
    hub.faults = [None, fault]
    assert plan(f"hf:{REPOSITORY}") == plan(model)
    assert hub.faults == []


def test_a_plan_names_what_is_wrong_with_a_remote_file(plan, hub):
    whole = hub.files[FILE]
    for data, fault in [(whole[:300], "inside its header"), (whole[:-99], "cut short"), (b"<html>", "HTML")]:
        hub.files[FILE] = data
        assert fault in plan(f"hf:{REPOSITORY}", status=1)
    hub.token = "secret"
    assert "gated" in plan(f"hf:{REPOSITORY}", status=1)


def test_a_plan_reads_the_header_of_every_shard(plan, hub, llama_cpp, tiny_model, tmp_path):
    model = tiny_model("qwen3", layers=1)
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 6, model, tmp_path / "m")
    shards = {f"F32/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("m-*.gguf"))}
    hub.files |= shards
    assert plan(f"hf:{REPOSITORY}:F32") == plan(model)
    first, second, *_ = shards
    hub.files[second] = shards[first]
    assert "is not shard 2" in plan(f"hf:{REPOSITORY}:F32", status=1)


def test_a_plan_reads_only_the_config_of_a_safetensors_repository(plan, hub, cache, tmp_path):
    hub.files = folder_files()
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 99}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | sizes).encode("utf-8-sig")
    (tmp_path / "config.json").write_bytes(hub.files["config.json"])
    assert plan(f"hf:{REPOSITORY}", "--type", "Q4_K") == plan(tmp_path / "config.json", "--type", "Q4_K")
    assert {r.path.split("/")[-1] for r in hub.requests if "/resolve/" in r.path} == {"config.json"}
    assert not cache.parent.exists()
