# shellcheck shell=bash
# Matches a CUDA toolkit and NCCL to a driver and its cards, in the notation of gpus.sh. In a list of cards, the
# first is the one that a run would use.

NEWEST_CARD_OF_CUDA12=121

installed_toolkits() {
  command -v nvcc || true
  printf '%s\n' /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc
  printf '%s\n' /usr/local/cuda-*/bin/nvcc | sort -rV
}

# toolkit_version NVCC: in the driver's notation, or 0 if NVCC does not run.
toolkit_version() {
  if [[ $("$1" --version 2>/dev/null) =~ release\ ([0-9]+)\.([0-9]+) ]]; then
    echo $((BASH_REMATCH[1] * 1000 + BASH_REMATCH[2] * 10))
  else
    echo 0
  fi
}

# architecture NVCC CARD: CMake's name for the code that runs on it, or nothing if NVCC is too new for it. A card
# that NVCC does not know yet gets PTX, which its driver compiles.
architecture() {
  "$1" --list-gpu-code | sed -n 's/^sm_\([0-9]*\)$/\1/p' | sort -n |
    awk -v card="$2" '$1 <= card { code = $1 ($1 == card ? "-real" : "-virtual") } END { print code }'
}

# architectures NVCC CARD...: CMake's list for those of the cards that NVCC can serve.
architectures() {
  local card code
  for card in $(printf '%s\n' "${@:2}" | sort -nu); do
    code=$(architecture "$1" "$card")
    if [[ -n $code ]]; then
      echo "$code"
    else
      say "leaving out the card of sm_$card, which $1 has dropped and a run would not choose"
    fi
  done | sort -uV | paste -sd ';'
}

# suits NVCC DRIVER CODE CARD...: whether each card gets code whose name ends in CODE, "-real" or "". A driver runs
# any toolkit up to its own major version. DRIVER may be empty.
suits() {
  local version driver=$2 card
  version=$(toolkit_version "$1")
  ((version >= OLDEST_CUDA && version / 1000 <= ${driver:-$version} / 1000)) || return 1
  for card in "${@:4}"; do
    [[ $(architecture "$1" "$card") == ?*$3 ]] || return 1
  done
}

gcc_major_version() { "${CXX:-g++}" -dumpversion | cut -d. -f1; }

run_trial() {
  local nvcc=$1 host=$2 folder=$3
  mkdir "$folder"
  timeout 600 "$nvcc" -ccbin "$host" -std=c++17 -Wno-deprecated-gpu-targets "$ROOT/tools/setup/cuda/trial.cu" \
    -o "$folder/trial" >"$folder/log" 2>&1 ||
    fail "$nvcc fails a trial compile with $host: $(grep -m1 -iE 'error|fatal' "$folder/log"); see $folder/log"
  rm -f "$folder/trial"
}

# passes_trial NVCC HOST_COMPILER: a pass is remembered until either program changes.
passes_trial() {
  provide "$CACHE/trials/$(cksum <<<"$*" | cut -d' ' -f1)" \
    "$("$1" --version; "$2" --version 2>&1; cksum <"$ROOT/tools/setup/cuda/trial.cu")" run_trial "$1" "$2"
}

# use_toolkit NVCC CARD...: sets NVCC and CUDA_OPTIONS, or says why it does not work and returns 1. Without
# cards, third_party/cuda.cmake picks architectures.
use_toolkit() {
  local nvcc host=${CUDAHOSTCXX:-${CXX:-g++}} is_cuda11=false
  nvcc=$(usable_nvcc "$1")
  shift
  (($(toolkit_version "$nvcc") >= 12000)) || is_cuda11=true
  # CUDA 11 refuses g++ 12. Only the .cu files need the older one.
  if [[ -z ${CUDAHOSTCXX:-} ]] && $is_cuda11 && (($(gcc_major_version) > 11)); then
    need_packages g++-11
    host=g++-11
  fi
  if ! passes_trial "$nvcc" "$host"; then
    [[ -z ${CUDAHOSTCXX:-} ]] && $is_cuda11 && is_portable && host=$(need_portable_gcc10) &&
      passes_trial "$nvcc" "$host" || return 1
    say "it passes with $host, which will compile the .cu files"
  fi
  NVCC=$nvcc
  CUDA_OPTIONS=("-DCMAKE_CUDA_COMPILER=$nvcc")
  [[ $host == g++ ]] || CUDA_OPTIONS+=("-DCMAKE_CUDA_HOST_COMPILER=$host")
  (($# == 0)) || CUDA_OPTIONS+=("-DCMAKE_CUDA_ARCHITECTURES=$(architectures "$nvcc" "$@")")
}

# use_installed_toolkit DRIVER CARD...: uses one that works and has machine code for the first card, or returns 1.
# Those that serve the other cards too come first. PTX has to do for a card that is newer than the fetched toolkit.
use_installed_toolkit() {
  local driver=$1 code=-real installed nvcc whole=() partial=()
  shift
  ((${1:-0} <= NEWEST_CARD_OF_CUDA12)) || code=
  mapfile -t installed < <(installed_toolkits)
  for nvcc in "${installed[@]}"; do
    suits "$nvcc" "$driver" "$code" "${@:1:1}" || continue
    if suits "$nvcc" "$driver" "" "$@"; then whole+=("$nvcc"); else partial+=("$nvcc"); fi
  done
  for nvcc in "${whole[@]}" "${partial[@]}"; do
    use_toolkit "$nvcc" "$@" && return
  done
  return 1
}

# use_fetched_toolkit DRIVER CARD...: CUDA 12.9, unless the first card or the driver is too old for it.
use_fetched_toolkit() {
  local driver=${1:-12000} prefix=$CUDA12
  shift
  if (($1 >= 50 && driver >= 12000)); then
    need_cuda12
  else
    (($1 < 50)) || can_have_cuda11 ||
      fail "found no CUDA toolkit for this driver, and can fetch none; install $(driver_for "$1")"
    need_cuda11
    prefix=$CUDA11
  fi
  use_toolkit "$prefix/bin/nvcc" "$@" ||
    fail "${prefix##*/} does not work; unset CUDAHOSTCXX if it is set, or delete $prefix to fetch it again"
}

# use_named_toolkit DRIVER CARD...
use_named_toolkit() {
  suits "$CUDACXX" "$1" "" "${@:2:1}" ||
    fail "CUDACXX=$CUDACXX is no nvcc 11.4 or later that suits this driver${2:+ and sm_$2}; name another, or unset it"
  use_toolkit "$CUDACXX" "${@:2}" ||
    fail "CUDACXX=$CUDACXX does not work; name a host compiler that it accepts in CUDAHOSTCXX, or unset it"
}

# Whether the program would find an NCCL: beside the toolkit's libraries, or wherever the loader looks.
has_own_nccl() {
  [[ -e $(dirname "$(readlink -f "$(command -v "$NVCC")")")/../lib64/libnccl.so.2 ]] ||
    [[ $(LD_PRELOAD=libnccl.so.2 env true 2>&1) == "" ]]
}

# Then even a single card may be one of a cluster's.
has_mpi() { command -v mpicxx >/dev/null; }

# use_nccl DRIVER CARD: fetches the one that starts there, and sets NCCL to its prefix.
use_nccl() {
  if (($2 < 60 || ${1:-12000} < 12000)); then
    NCCL=$NCCL_KEPLER
    want_kepler_nccl
  else
    NCCL=$NCCL_PASCAL
    want_pascal_nccl
  fi
  [[ ! -f $NCCL/.complete ]] || CUDA_OPTIONS+=("-DTANDEM_NCCL_DIR=$NCCL/lib")
}

# check_toolkit_in_reach MODE: fails a K80 build that can have no toolkit, before anything is fetched.
check_toolkit_in_reach() {
  local nvcc
  [[ $1 == k80 && -z ${CUDACXX:-} ]] && ! can_have_cuda11 || return 0
  while read -r nvcc; do
    ! suits "$nvcc" "" -real 37 || return 0
  done < <(installed_toolkits)
  cannot_fetch_cuda11
}

# choose_for_other_machines CARD,...: this machine's driver and toolkits say nothing about theirs.
choose_for_other_machines() {
  local cards card
  mapfile -t cards < <(tr , '\n' <<<"$1" | sort -nu)
  if [[ -n ${CUDACXX:-} ]]; then use_named_toolkit "" "${cards[@]}"; else use_fetched_toolkit "" "${cards[@]}"; fi
  for card in "${cards[@]}"; do
    suits "$NVCC" "" -real "$card" ||
      fail "$NVCC has no machine code for sm_$card; name only cards that its --list-gpu-code shows"
  done
  use_nccl "$(toolkit_version "$NVCC")" "${cards[0]}"
}

# choose_toolchain auto|k80|cpu|CARD,...: fetches what is missing, and sets BUILD, CUDA_OPTIONS and NCCL, which is
# empty if none is to be fetched.
# shellcheck disable=SC2034,SC2153  # The callers read them, and find_cards sets DRIVER.
choose_toolchain() {
  local mode=$1 cards card
  BUILD=$ROOT/build CUDA_OPTIONS=(-DTANDEM_CUDA=OFF) NCCL=
  [[ $mode != cpu ]] || return 0
  if [[ $mode == [0-9]* ]]; then
    choose_for_other_machines "$mode"
    return
  fi

  find_cards
  cards=("${CARDS[@]}")
  for card in "${cards[@]}"; do
    ((card >= 50)) || mode=k80
  done
  if [[ $mode == k80 ]]; then
    BUILD=$ROOT/build-k80
    cards=(37 "${cards[@]}")
  fi

  if [[ -n ${CUDACXX:-} ]]; then
    use_named_toolkit "$DRIVER" "${cards[@]}"
  elif ! use_installed_toolkit "$DRIVER" "${cards[@]}"; then
    if ((${#cards[@]} == 0)); then
      say "found no usable NVIDIA card or CUDA toolkit; building for the CPU"
      return
    fi
    use_fetched_toolkit "$DRIVER" "${cards[@]}"
  fi

  # The machine's own NCCL is likely to be too new where the card or the driver needed a fetched toolkit.
  ((${#cards[@]})) || return 0
  if ((cards[0] < 60)) || [[ $NVCC == "$CUDA11"/* || $NVCC == "$CUDA12"/* ]] ||
    { { ((${#cards[@]} > 1)) || has_mpi; } && ! has_own_nccl; }; then
    use_nccl "$DRIVER" "${cards[0]}"
  fi
}

# configure_program MODE: all that comes before the compiler, for the program without its tests.
configure_program() {
  check_toolkit_in_reach "$1"
  need_host_toolchain
  choose_toolchain "$1"
  configure "$BUILD" -DTANDEM_TESTS=OFF "${CUDA_OPTIONS[@]}"
}
