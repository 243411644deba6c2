#!/usr/bin/env bash
# Everything that needs a real GPU. tensorop_cli/native/cuda/README.md says what to install first.
#
#   benchmarks/gpu_check.sh [FOLDER [STEP...]]
#
# Steps: selftest, tests, sanitizer, benchmark, profile. The default is all but profile. Each
# leaves a log in FOLDER (gpu-results). Exits 1 if any step fails, and 3 without a GPU.
set -uo pipefail

folder=$(realpath -m "${1:-gpu-results}")
steps=("${@:2}")
[ ${#steps[@]} -gt 0 ] || steps=(selftest tests sanitizer benchmark)
cd "$(dirname "$0")/.." || exit
failed=0

step() {
    local name=$1 verdict=passed
    shift
    echo "== $name"
    "$@" 2>&1 | tee "$folder/$name.log" || { verdict=FAILED failed=1; }
    echo "$name: $verdict" >>"$folder/summary.txt"
}

# Without CuPy's pool each array is an allocation of its own, so that the sanitizer sees its ends.
unpooled="
import cupy, sys
from tensorop_cli.cli.main import run
cupy.cuda.set_allocator(None)
sys.exit(run(['backends', '--test', '--device', '0']))"

python -m tensorop_cli backends --backend cupy || exit
mkdir -p "$folder" && python -m tensorop_cli backends --device 0 >"$folder/summary.txt" || exit

for each in "${steps[@]}"; do
    case $each in
    selftest) step selftest python -m tensorop_cli backends --test --backend cupy ;;
    tests) step tests python -m pytest -m gpu -q tests/native/cuda ;;
    sanitizer)
        for tool in memcheck racecheck synccheck initcheck; do
            # initcheck must see every kernel that writes, so it takes in CuPy's too.
            only=(--kernel-name kns=tensorop_)
            [ $tool != initcheck ] || only=()
            step "$tool" compute-sanitizer --tool $tool --error-exitcode 1 "${only[@]}" \
                python -c "$unpooled"
        done
        ;;
    benchmark) step benchmark python benchmarks/gpu.py --json "$folder/benchmark.json" ;;
    profile)
        step profile ncu --set full --kernel-name 'regex:^tensorop_.*_(rows|boxes|columns)_' \
            --launch-count 2 --force-overwrite --export "$folder/profile" \
            python benchmarks/gpu.py --only "${CASE:-layernorm width 4096 f16}"
        ;;
    *) echo "unknown step: $each" >&2 && exit 2 ;;
    esac
done

echo "== summary"
cat "$folder/summary.txt"
exit $failed
