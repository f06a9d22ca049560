# shellcheck shell=bash
# The host's compiler, build tools and libraries: Debian 12's own, or the same versions from conda-forge.
# The latter, the portable toolchain, links against glibc 2.28 and so serves any newer distribution.

PORTABLE=$CACHE/portable
PORTABLE_CXX=bin/x86_64-conda-linux-gnu-g++
HOST_OPTIONS=()

BUILD_PACKAGES=(ca-certificates ccache cmake g++ ninja-build pkg-config python3-pip
  libabsl-dev libboost-dev libcli11-dev libcurl4-openssl-dev libedit-dev libfmt-dev libpcre2-dev libspdlog-dev
  libssl-dev libutf8proc-dev nlohmann-json3-dev prometheus-cpp-dev "${PAGE_PACKAGES[@]}")
TEST_PACKAGES=(chromium dpkg-dev file libgmock-dev libgtest-dev libopenmpi-dev openmpi-bin)
# shellcheck disable=SC2034  # tools/lint.sh and .ci/run read these.
CPP_LINT_PACKAGES=(clang-22 clang-format clang-tidy-22 g++-11) JS_LINT_PACKAGES=(eslint node-typescript)
PORTABLE_PACKAGES=(gxx_impl_linux-64=11.4 sysroot_linux-64=2.28 ccache cmake=3.31 ninja patchelf pkg-config python=3.11 pip
  boost-cpp=1.74 cli11=2.3.2 libabseil=20220623.0 libcurl libedit=3.1 libutf8proc=2.8 nlohmann_json=3.11
  openssl=3 pcre2=10 prometheus-cpp=1 spdlog=1.10 zlib)

need_build_packages() { need_packages "${BUILD_PACKAGES[@]}"; }

need_test_packages() { need_packages "${TEST_PACKAGES[@]}"; }

# As in "debian 12".
distribution() {
  # shellcheck disable=SC1091
  (. /etc/os-release && echo "${ID:-} ${VERSION_ID:-}") 2>/dev/null || true
}

# Prints "system" or "portable".
host_toolchain() {
  case ${TANDEM_TOOLCHAIN:-} in
    system | portable) echo "$TANDEM_TOOLCHAIN" ;;
    "") [[ $(distribution) == "debian 12" || $(uname -m) != x86_64 ]] && echo system || echo portable ;;
    *) fail "TANDEM_TOOLCHAIN is '$TANDEM_TOOLCHAIN'; set it to system or portable, or unset it" ;;
  esac
}

is_portable() { [[ ${CXX:-} == "$PORTABLE/$PORTABLE_CXX" ]]; }

# Fetches what is missing, and sets HOST_OPTIONS and the environment of the build.
# shellcheck disable=SC2034  # The callers read it.
need_host_toolchain() {
  local kind
  kind=$(host_toolchain)
  if [[ $kind == system ]]; then
    need_build_packages
    return
  fi
  [[ -z ${CXX:-} ]] || is_portable ||
    fail "CXX=$CXX cannot use the portable libraries; unset it, or set TANDEM_TOOLCHAIN=system" \
      "and install those of third_party/README.md yourself"
  need_from_conda "$PORTABLE" "${PORTABLE_PACKAGES[@]}"
  export PATH=$PORTABLE/bin:$PATH CXX=$PORTABLE/$PORTABLE_CXX
  # By name, librt is that of the old glibc. CMake would look for the system's.
  HOST_OPTIONS=("-DCMAKE_PREFIX_PATH=$PORTABLE" -DCUDAToolkit_rt_LIBRARY:STRING=-lrt
    "-DTANDEM_PAGE_PREFIX=${TANDEM_PAGE_PREFIX:-$(want_page_libraries)}")
}

# The headers of g++ 11.2 and later defeat nvcc 11.4 and 11.5. Prints the compiler for those.
need_portable_gcc10() {
  need_from_conda "$PORTABLE-gcc10" gxx_impl_linux-64=10.4 sysroot_linux-64=2.28
  echo "$PORTABLE-gcc10/$PORTABLE_CXX"
}
