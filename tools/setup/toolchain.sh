# shellcheck shell=bash
# Matches a CUDA toolkit to this machine's driver and cards. A card is its compute capability, as in 37.

OLDEST_CUDA=11040 # In the driver's notation: 1000 * major + 10 * minor.
OLDEST_CARD=35

build_list_gpus() { mkdir "$1" && "${CXX:-g++}" "$ROOT/tools/setup/list_gpus.cc" -o "$1/list_gpus" -ldl; }

# Whether the PCI bus has a display or 3D controller by NVIDIA, with or without a driver.
has_nvidia_card() {
  local device
  for device in /sys/bus/pci/devices/*; do
    [[ -r $device/vendor && $(<"$device/vendor") == 0x10de && $(<"$device/class") == 0x03* ]] && return
  done
  return 1
}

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

# architectures NVCC CARD...: prints CMake's list for these cards, and fails if NVCC is too new for one.
# A card that NVCC does not know yet gets PTX, which its driver compiles.
architectures() {
  local known card nearest list=()
  known=$("$1" --list-gpu-code | sed -n 's/^sm_\([0-9]*\)$/\1/p' | sort -n)
  for card in "${@:2}"; do
    nearest=$(awk -v card="$card" '$1 <= card { nearest = $1 } END { print nearest }' <<<"$known")
    case $nearest in
      "") return 1 ;;
      "$card") list+=("$card-real") ;;
      *) list+=("$nearest-virtual") ;;
    esac
  done
  printf '%s\n' "${list[@]}" | sort -uV | paste -sd ';'
}

# suits NVCC DRIVER CARD...: a driver runs any toolkit up to its own major version. DRIVER may be empty.
suits() {
  local version driver=$2
  version=$(toolkit_version "$1")
  ((version >= OLDEST_CUDA && version / 1000 <= ${driver:-$version} / 1000)) &&
    architectures "$1" "${@:3}" >/dev/null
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

# use_toolkit NVCC CARD...: sets CUDA_OPTIONS, or says why NVCC does not work and returns 1. Without cards,
# third_party/cuda.cmake picks architectures.
use_toolkit() {
  local nvcc=$1 host=${CUDAHOSTCXX:-${CXX:-g++}} is_cuda11=false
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
  CUDA_OPTIONS=("-DCMAKE_CUDA_COMPILER=$nvcc")
  [[ $host == g++ ]] || CUDA_OPTIONS+=("-DCMAKE_CUDA_HOST_COMPILER=$host")
  (($# == 0)) || CUDA_OPTIONS+=("-DCMAKE_CUDA_ARCHITECTURES=$(architectures "$nvcc" "$@")")
}

# use_installed_toolkit DRIVER CARD...: uses the first that suits and works, or returns 1.
use_installed_toolkit() {
  local nvcc installed
  mapfile -t installed < <(installed_toolkits)
  for nvcc in "${installed[@]}"; do
    suits "$nvcc" "$@" && use_toolkit "$nvcc" "${@:2}" && return
  done
  return 1
}

# use_private_toolkit CARD...
use_private_toolkit() {
  need_cuda11
  use_toolkit "$CUDA11/bin/nvcc" "$@" ||
    fail "CUDA 11.8 does not work; unset CUDAHOSTCXX if it is set, or delete $CUDA11 to fetch it again"
}

# check_toolkit_in_reach auto|k80|cpu: fails a K80 build that can have no toolkit, before anything is fetched.
check_toolkit_in_reach() {
  local nvcc
  [[ $1 == k80 && -z ${CUDACXX:-} && ! -f $CUDA11/.complete ]] && ! can_fetch_cuda11 || return 0
  while read -r nvcc; do
    ! suits "$nvcc" "" 37 || return 0
  done < <(installed_toolkits)
  cannot_fetch_cuda11
}

# choose_toolchain auto|k80|cpu: fetches what is missing, and sets BUILD and CUDA_OPTIONS.
# shellcheck disable=SC2034  # The callers read them.
choose_toolchain() {
  local mode=$1 answer driver found=() cards=() card
  BUILD=$ROOT/build
  CUDA_OPTIONS=(-DTANDEM_CUDA=OFF)
  [[ $mode != cpu ]] || return 0

  provide "$CACHE/list_gpus" "$(cksum <"$ROOT/tools/setup/list_gpus.cc")" build_list_gpus
  answer=$(timeout -k 5 120 "$CACHE/list_gpus/list_gpus") ||
    fail "the NVIDIA driver hangs or crashes; check nvidia-smi, or pass --cpu"
  read -r driver answer <<<"$answer"
  read -ra found <<<"$answer"
  for card in "${found[@]}"; do
    if ((card < OLDEST_CARD)); then
      say "leaving out a card of compute capability $card: CUDA 11 starts at $OLDEST_CARD"
    else
      cards+=("$card")
      ((card >= 50)) || mode=k80
    fi
  done
  if [[ -z $driver ]] && has_nvidia_card; then
    say "this machine has an NVIDIA card but no working driver, so models will run on the CPU." \
      "A K80 needs version 470: nvidia-driver-470-server on Ubuntu, nvidia-tesla-470-driver in Debian's non-free."
  fi
  ((${#cards[@]})) || driver=
  ((${driver:-$OLDEST_CUDA} >= OLDEST_CUDA)) ||
    fail "the NVIDIA driver is too old for CUDA 11.4; install version 470 or later, or pass --cpu"
  if [[ $mode == k80 ]]; then
    BUILD=$ROOT/build-k80
    cards+=(37)
  fi

  if [[ -n ${CUDACXX:-} ]]; then
    suits "$CUDACXX" "$driver" "${cards[@]}" ||
      fail "CUDACXX=$CUDACXX is no nvcc 11.4 or later that suits this driver and these cards" \
        "(${cards[*]:-none}); name another, or unset it"
    use_toolkit "$CUDACXX" "${cards[@]}" ||
      fail "CUDACXX=$CUDACXX does not work; name a host compiler that it accepts in CUDAHOSTCXX, or unset it"
  elif ! use_installed_toolkit "$driver" "${cards[@]}"; then
    if ((${#cards[@]} == 0)); then
      say "found no usable NVIDIA card or CUDA toolkit; building for the CPU"
      return
    fi
    use_private_toolkit "${cards[@]}"
  fi

  if [[ $mode == k80 ]]; then
    want_kepler_nccl
    [[ ! -f $NCCL_KEPLER/.complete ]] || CUDA_OPTIONS+=("-DTANDEM_NCCL_DIR=$NCCL_KEPLER/lib")
  fi
}
