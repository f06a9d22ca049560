# shellcheck shell=bash
# Configures and compiles a build folder.

need_build_packages() {
  need_packages ca-certificates ccache cmake g++ ninja-build pkg-config \
    libabsl-dev libboost-dev libcli11-dev libcurl4-openssl-dev libfmt-dev libpcre2-dev libspdlog-dev libssl-dev \
    nlohmann-json3-dev prometheus-cpp-dev
}

need_test_packages() { need_packages chromium libgmock-dev libgtest-dev; }

# configure FOLDER CMAKE_OPTION...: starts FOLDER's configuration afresh if the options or compiler
# variables have changed, since CMake can neither change compilers nor forget an option.
configure() {
  local folder=$1 stamp=$1/options.txt log=$1/configure.log options
  shift
  options=$(printf '%s\n' "$ROOT" "$@" "${CXX:-}" "${CXXFLAGS:-}" "${CUDAHOSTCXX:-}" "${CUDAFLAGS:-}")
  [[ -f $stamp && -f $folder/build.ninja && $(<"$stamp") == "$options" ]] && return
  mkdir -p "$folder"
  rm -rf "$stamp" "$folder/CMakeCache.txt" "$folder/CMakeFiles"
  if ! cmake -S "$ROOT" -B "$folder" -G Ninja "$@" >"$log" 2>&1; then
    cat "$log" >&2
    fail "CMake could not configure $folder; its reason is above"
  fi
  printf '%s\n' "$options" >"$stamp"
}

# One job per core, but no more than fit in memory at 1.5 GB each.
job_count() {
  awk -v cores="$(nproc)" '/^MemAvailable:/ { fit = int($2 / 1500000) }
    END { print (fit < 1 ? 1 : fit < cores ? fit : cores) }' /proc/meminfo
}

# compile FOLDER TARGET...
compile() {
  local folder=$1
  shift
  cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}" --target "$@" \
    >&2 </dev/null || fail "the build in $folder failed; the compiler's reason is above"
}
