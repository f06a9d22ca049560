# shellcheck shell=bash
# What the system lacks in a usable build comes from conda-forge, through whichever conda client the
# machine has, or else through rattler, the conda project's own library, from PyPI.

LLAMA_CPP=$CACHE/llama.cpp
CUDA12=$CACHE/cuda-12.9
NCCL_KEPLER=$CACHE/nccl-cuda-11.8
NCCL_PASCAL=$CACHE/nccl-cuda-12
RATTLER=$CACHE/rattler

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

install_rattler() {
  say "found none of micromamba, mamba and conda; fetching a conda client into $1 (once)"
  { python3 -m venv "$1" && "$1/bin/python" -m pip install --quiet --only-binary :all: "$(rattler_pin)"; } >&2 ||
    fail "could not install $(rattler_pin) from PyPI; check the network, or put micromamba on PATH"
}

rattler_pin() { grep '^py-rattler==' "$REQUIREMENTS"; }

# conda_create ARGUMENT... FOLDER
conda_create() {
  local folder=${*: -1} arguments=("${@:1:$#-1}") client
  if conda_client >/dev/null; then
    client=("$(conda_client)" create --yes --quiet --override-channels -c conda-forge)
  else
    ! has dpkg-query || need_packages ca-certificates
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
    provide "$RATTLER" "$(rattler_pin) $(python3 --version)" install_rattler || exit
    client=(env "RATTLER_CACHE_DIR=$RATTLER/cache" "$RATTLER/bin/python" "$ROOT/tools/setup/conda_create.py")
  fi
  say "fetching ${folder##*/} from conda-forge into $folder (once)"
  # A client refuses CUDA 12 under driver 470, although that machine may be compiling for others.
  CONDA_OVERRIDE_CUDA='' "${client[@]}" -p "$folder" "${arguments[@]}" >&2 ||
    fail "could not fetch ${arguments[*]} from conda-forge; check the network and the free space in $CACHE"
}

# need_from_conda FOLDER [OPTION...] PACKAGE...
need_from_conda() { provide "$1" "${*:2}" conda_create "${@:2}"; }

# The independent reference of the cross-check tests.
want_llama_cpp() {
  need_from_conda "$LLAMA_CPP" 'llama.cpp=9222=cpu_*' ||
    say "until that works, the comparisons with llama.cpp are skipped"
}

# The last NCCL that starts without memory pools, which Kepler and Maxwell lack, in a build with Kepler code.
want_kepler_nccl() {
  need_from_conda "$NCCL_KEPLER" --no-deps nccl=2.22.3.1=hee583db_0 ||
    say "until that works, --comm nccl needs NCCL 2.14 to 2.22 for CUDA 11, named with --nccl-lib"
}

# Has code up to Blackwell, and needs driver 525. Later builds, such as 2.30.7, need a newer libstdc++ than Debian 12's.
want_pascal_nccl() {
  need_from_conda "$NCCL_PASCAL" --no-deps nccl=2.26.5.1=ha44e49d_0 ||
    say "until that works, --comm nccl needs an NCCL of your own, named with --nccl-lib"
}

# The one toolkit that compiles for Maxwell to Blackwell.
need_cuda12() {
  need_from_conda "$CUDA12" cuda-version=12.9 cuda-nvcc-impl=12.9.86 cuda-cuobjdump cuda-nvtx-dev \
    libcublas-dev=12.9.1.4
}
