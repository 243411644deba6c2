"""How often `--check` is right: on sound kernels, on faulty ones, on corruption and on probes.

    python benchmarks/diagnosis.py [PART ...] [--trials N] [--seed N]

The kernels and inputs are those of tests/support. It needs the `test` and `peers` extras.
Every wrong verdict is printed to standard error.
"""

import argparse
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import device_kernels as device
import peer_kernels as peers
import softmax_kernels
import staged_kernels as staged
import trials
import unseen_kernels
from trials import BACKWARD, FORWARD, pick

OPS = (*FORWARD, *BACKWARD, "norm")
SOFTMAXES = ("softmax", "logsoftmax")


def sound(folder, count, seed):
    def simulated(problem):
        kernel = device.Kernel(pick(rng, device.ORDERS), pick(rng, device.FORMS))
        return device.run(kernel, *problem), []

    def simulated_softmax(problem):
        kernel = pick(rng, softmax_kernels.SOUND)
        return {"y": kernel(problem.tensors["x"], log=problem.op == "logsoftmax")}, []

    every = dict.fromkeys(OPS, peers.TORCH_DTYPES)
    row("Kernels", "Runs", "Outputs", "False alarms", "Largest share of the bound")
    row(*["---"] * 5)
    for title, kernel, dtypes in (
        ("PyTorch", peers.by_torch, every),
        ("ONNX Runtime", peers.by_onnx_runtime, peers.ONNX_DTYPES),
        ("Simulated", simulated, every),
        ("Simulated softmax", simulated_softmax, dict.fromkeys(SOFTMAXES, trials.DTYPES)),
    ):
        rng, runs, shares, alarms = np.random.default_rng(seed), 0, [], 0
        for _ in range(10 * count):
            op = pick(rng, list(dtypes))
            make = trials.real_problem if rng.random() < 0.1 else trials.any_problem
            problem = make(rng, op, pick(rng, dtypes[op]))
            if op in SOFTMAXES:
                problem = problem._replace(tensors={"x": problem.tensors["x"]})
            if not (result := kernel(problem)):
                continue
            runs += 1
            for name, found in trials.check(folder, problem, result[0], *result[1]).items():
                shares.append(found["worst"]["error"] if found["worst"] else 0)
                if not found["match"]:
                    alarms += 1
                    complain(f"false alarm on {title}'s {name}", problem, found["bias"])
        row(title, runs, len(shares), alarms, f"{max(shares):.0%}")


def faults(folder, count, seed):
    columns = ("Visible", "of them missed", "Named first", "Blamed wrongly")
    row("Fault", *columns)
    row(*["---"] * 5)
    total, largest_missed = Counter(), 0.0
    for number, (title, make) in enumerate(faulty_trials().items()):
        rng, seen = np.random.default_rng([seed, number]), Counter()
        for _ in range(count):
            problem, outputs, size, ids = make(rng)
            (found,) = trials.check(folder, problem, outputs).values()
            first = [each["id"] for each in found["causes"][: len(ids)]]
            largest_missed = max(largest_missed, 0 if first else size)
            if size > trials.VISIBLE:
                is_right, is_wrong = sorted(first) == sorted(ids), set(first) - {*ids, "unknown"}
                marks = True, not first, is_right, bool(is_wrong)
                seen.update(dict(zip(columns, marks, strict=True)))
                if not is_right:
                    complain(f"{title} called {first or 'a match'}", problem)
        row(title, *(int(seen[column]) for column in columns))
        total.update(seen)
    row("All", *(int(total[column]) for column in columns))
    named, blamed = (total[each] / total["Visible"] for each in columns[2:])
    print(f"\nOf visible faults, {named:.1%} were named first and {blamed:.1%} blamed wrongly.")
    print(f"The largest fault that passed: {largest_missed:.1f} times a sound kernel's error.")


def faulty_trials():
    """Each gives a problem, the output to check, the size of its fault, and the true causes."""

    def of_formula(fault, rng):
        problem, _, outputs = trials.faulty_trial(rng, fault)
        return problem, outputs, trials.fault_size(problem, *next(iter(outputs.items()))), [fault]

    def of_stages(chosen, rng):
        trial = staged.trial(rng, *chosen)
        return trial, trial.outputs, trial.size, [each.id or "unknown" for each in chosen]

    made = {f"`{fault}`": partial(of_formula, fault) for fault in trials.FAULTS}
    for names in [(name,) for name in staged.FAULTS] + staged.PAIRS:
        made[" and ".join(names)] = partial(of_stages, [staged.FAULTS[name] for name in names])
    return made


def unseen(folder, count, seed):
    row("Kernel", "Its stage", "Stage found", "Cause")
    row(*["---"] * 4)
    right = 0
    for kernel in unseen_kernels.KERNELS:
        op, tensors, flags, outputs = kernel.make(np.random.default_rng(seed))
        (found,) = trials.check(folder, trials.Problem(op, tensors, flags), outputs).values()
        first = next(iter(found["causes"]), {"id": "a match", "stage": None})
        right += first["stage"] == kernel.stage
        row(kernel.name, kernel.stage, first["stage"], first["id"])
    print(f"\nThe right stage for {right} of {len(unseen_kernels.KERNELS)}.")


def corruption(folder, count, seed):
    flagged = unknown = 0
    for number, kind in enumerate(trials.CORRUPTIONS):
        rng = np.random.default_rng([seed, number])
        for _ in range(count // 2):
            problem, outputs = trials.corrupted_trial(rng, kind)
            (found,) = trials.check(folder, problem, outputs).values()
            for cause in found["causes"][:1]:
                flagged += 1
                unknown += cause["id"] == "unknown"
                if cause["id"] != "unknown":
                    complain(f"{kind} called {cause['id']}", problem)
    print(f"Corruption of {len(trials.CORRUPTIONS)} kinds: {unknown} of {flagged} called unknown.")


def probes(folder, count, seed):
    rng, seen = np.random.default_rng(seed), Counter()
    settings = [(op, {}) for op in OPS if op.startswith(("layer", "rms"))]
    settings += [(op, {"groups": 4, "format": "nchw"}) for op in OPS if op.startswith("group")]
    settings += [("norm", {"p": 2}), ("norm", {"p": np.inf})]
    for (op, flags), dtype, width in product(settings, trials.DTYPES, (8, 768, 8192)):
        shape = f"2,8,2,{width // 4}" if "groups" in flags else f"6,{width}"
        problems = list(trials.probe_problems(folder, op, dtype, shape, flags))
        for fault in (None, *trials.probe_faults(op, dtype, flags)):
            add, form = pick(rng, device.ORDERS), pick(rng, device.FORMS)
            kernel, causes = device.Kernel(add, form, fault, int(rng.integers(720))), []
            for cause in trials.causes_on_probes(folder, problems, kernel):
                causes.append(cause)
                if cause == fault:
                    break
            kind = "faulty" if fault else "sound"
            seen.update({kind: 1, f"{kind} flagged": bool(causes), "named": fault in causes})
            if fault not in (causes or [None]):
                complain(f"{fault} called {causes} on the probes", op, dtype, shape, flags, kernel)
    print(
        f"Probes: of {seen['faulty']} faulty kernels {seen['faulty flagged']} were flagged and "
        f"{seen['named']} named; of {seen['sound']} sound ones, {seen['sound flagged']} flagged."
    )


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def complain(*parts):
    print(*parts, sep=": ", file=sys.stderr, flush=True)


def main():
    parts = {each.__name__: each for each in (sound, faults, unseen, corruption, probes)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--trials", type=int, default=50, help="for each fault")
    parser.add_argument("--seed", type=int, default=2024)
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in given.parts or parts:
            parts[name](folder, given.trials, given.seed)
            print()


if __name__ == "__main__":
    main()
