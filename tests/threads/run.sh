#!/usr/bin/env bash
# Builds the threaded tests under ThreadSanitizer, and runs them. Arguments go to GoogleTest.

# shellcheck source=tools/setup/all.sh
. "$(dirname "$(readlink -f "$0")")/../../tools/setup/all.sh"

need_build_packages
need_test_packages
configure "$ROOT/build-threads" -DTANDEM_CUDA=OFF -DTANDEM_TSAN=ON
compile "$ROOT/build-threads" threads_test

# These take the same paths as the others, and the sanitizer makes them slow. The build has no CUDA.
filter='-*cuda*:*AMillion*:*FarLarger*:*OddShapes*cpu2x2*:*cpu3*:*cpu4_peer:*cpu4_host:*cpu4*_host_*:*size4*'
[[ ${TANDEM_TEST_FULL:-} != 1 ]] || filter='-*cuda*'
# g++ 12's sanitizer cannot start under the wider address randomisation of recent kernels.
cd "$ROOT/build-threads"
export TSAN_OPTIONS="halt_on_error=1 suppressions='$ROOT/tests/threads/suppressions.txt' ${TSAN_OPTIONS:-}"
timeout 1200 setarch --addr-no-randomize tests/threads_test --gtest_brief=1 "--gtest_filter=$filter" "$@"
